"""The paper's h(q) in other libraries: fused numba loops on all cores, and PyTorch on a GPU."""

import numba
import numpy as np


def compute_hurst_with_torch(images, scales, q, batch_size=256):
    """Transcribe the equations for all windows of a batch at once, in float32."""
    import torch

    orders = torch.tensor(q, dtype=torch.float32, device="cuda")
    logs = []
    for batch in torch.from_numpy(images).split(batch_size):
        batch = batch.cuda().float()
        by_scale = [_compute_torch_logs(torch, batch, int(s), orders) for s in scales]
        logs.append(torch.stack(by_scale, dim=1))
    return _fit_slopes(torch.cat(logs).cpu().numpy(), scales)


def _compute_torch_logs(torch, batch, s, orders):
    count, height, width = batch.shape
    m = height // s
    n = width // s
    corners = [(r, t) for r in (0, height - m * s) for t in (0, width - n * s)]
    windows = torch.stack([batch[:, r : r + m * s, t : t + n * s] for r, t in corners], dim=1)
    windows = windows.reshape(count, 4, m, s, n, s).transpose(3, 4).reshape(count, -1, s, s)
    # A product with a triangular matrix is faster than `cumsum` on such short axes.
    ones = torch.ones(s, s, device="cuda").tril()
    surfaces = (ones @ windows @ ones.T).flatten(2)
    offsets = torch.arange(s, device="cuda") - (s - 1) / 2
    i, j = torch.cartesian_prod(offsets, offsets).T
    basis = torch.stack([torch.full_like(i, 1 / s), i / i.norm(), j / j.norm()], dim=1)
    squares = surfaces.square().sum(dim=2) - (surfaces @ basis).square().sum(dim=2)
    log_f = (squares / s**2).log() / 2
    return (torch.logsumexp(log_f[..., None] * orders, dim=1) - np.log(4 * m * n)) / orders


def compute_hurst_with_numba(images, scales, q):
    """One pass over each window, with nothing stored, and an image on each core."""
    return _fit_slopes(_compute_numba_logs(images, np.asarray(scales), q), scales)


@numba.njit(parallel=True, fastmath=True)
def _compute_numba_logs(images, scales, q):
    logs = np.empty((len(images), len(scales), len(q)))
    for k in numba.prange(len(images)):
        # From a summed-area table, the innermost loop has no running sum and so vectorises.
        height, width = images[k].shape
        area = np.zeros((height + 1, width + 1))
        for i in range(height):
            run = 0.0
            for j in range(width):
                run += images[k, i, j]
                area[i + 1, j + 1] = area[i, j + 1] + run
        for index, s in enumerate(scales):
            m, n = height // s, width // s
            powers = np.zeros(len(q))
            for r0 in 0, height - m * s:
                for t0 in 0, width - n * s:
                    for r in range(r0, r0 + m * s, s):
                        for t in range(t0, t0 + n * s, s):
                            log_f = _compute_window_log(area, r, t, s)
                            for p in range(len(q)):
                                powers[p] += np.exp(q[p] * log_f)
            logs[k, index] = np.log(powers / (4 * m * n)) / q
    return logs


@numba.njit(fastmath=True, inline="always")
def _compute_window_log(area, r, t, s):
    middle = (s - 1) / 2
    top = area[r, t + 1 : t + 1 + s]
    squares = total = by_i = by_j = 0.0
    for i in range(s):
        row, left, row_total = (
            area[r + 1 + i, t + 1 : t + 1 + s],
            area[r + 1 + i, t] - area[r, t],
            0.0,
        )
        for j in range(s):
            g = row[j] - top[j] - left
            squares += g * g
            row_total += g
            by_j += g * (j - middle)
        total += row_total
        by_i += row_total * (i - middle)
    residual = squares - total**2 / s**2 - (by_i**2 + by_j**2) * 12 / (s**2 * (s**2 - 1))
    return np.log(residual / s**2) / 2


def _fit_slopes(logs, scales):
    x = np.log(scales) - np.log(scales).mean()
    return np.einsum("s,nsq->nq", x / (x @ x), logs)
