"""From log F_q(s) to the exponents (equations 7 to 10), for NumPy and JAX arrays alike."""

from typing import Any, NamedTuple


class Exponents(NamedTuple):
    """The exponents, each of shape (..., q)."""

    h: Any
    tau: Any
    alpha: Any
    f: Any
    r_squared: Any


def compute_exponents(log_fluctuations: Any, weighted_logs: Any, scales: Any, q: Any) -> Exponents:
    """Return the exponents of tables with shape (..., scale, q)."""
    h, r_squared = fit_slope(log_fluctuations, scales)
    # A slope is linear in its table, so the slope of the derivative is tau'(q), with no finite
    # differences: alpha does not depend on which other values of q are requested.
    alpha, _ = fit_slope(weighted_logs, scales)
    q = q.reshape((1,) * (h.ndim - 1) + q.shape)
    return Exponents(h, q * h - 2, alpha, q * (alpha - h) + 2, r_squared)


def fit_slope(table: Any, scales: Any) -> tuple[Any, Any]:
    """Return a table's slope against log s and the fit's R², skipping scales that are NaN."""
    xp = table.__array_namespace__()
    is_valid = ~xp.isnan(table)
    count = is_valid.sum(-2, keepdims=True, dtype=table.dtype)

    def subtract_mean(values: Any) -> Any:
        mean = xp.where(is_valid, values, 0).sum(-2, keepdims=True) / count
        return xp.where(is_valid, values - mean, 0)

    x, y = (
        subtract_mean(xp.broadcast_to(xp.log(scales)[:, None], is_valid.shape)),
        subtract_mean(table),
    )
    xx, xy, yy = (x * x).sum(-2), (x * y).sum(-2), (y * y).sum(-2)
    return xy / xx, xy * xy / (xx * yy)
