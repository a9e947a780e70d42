"""Equations 1 to 10 of the MF-DFA paper, transcribed literally in float64."""

import numpy as np

TERMS = {
    "plane": [(0, 0), (1, 0), (0, 1)],
    "bilinear": [(0, 0), (1, 0), (0, 1), (1, 1)],
    "quadratic": [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (0, 2)],
    "unsummed": [(0, 0), (1, 0), (0, 1)],
    "unsummed_bilinear": [(0, 0), (1, 0), (0, 1), (1, 1)],
}


def extract_windows(image, s, corners=4):
    """Step 1, repeated from each corner."""
    m, n = image.shape[0] // s, image.shape[1] // s
    rows, columns = image.shape[0] - m * s, image.shape[1] - n * s
    for r, t in [(0, 0), (0, columns), (rows, 0), (rows, columns)][:corners]:
        block = image[r : r + m * s, t : t + n * s]
        yield block.reshape(m, s, n, s).swapaxes(1, 2).reshape(-1, s, s)


def build_design_matrix(s, detrend):
    i, j = np.mgrid[1 : s + 1, 1 : s + 1] / s
    return np.stack([(i**a * j**b).ravel() for a, b in TERMS[detrend]], axis=1)


def compute_window_fluctuations(image, s, detrend="plane", corners=4):
    """Equations 1 to 4. A window that is flat to rounding gives 0."""
    design, result = build_design_matrix(s, detrend), []
    for x in extract_windows(np.asarray(image, np.float64), s, corners):
        g = (x if "unsummed" in detrend else x.cumsum(1).cumsum(2)).reshape(len(x), -1)
        y = g - (g @ np.linalg.pinv(design).T) @ design.T
        f = np.sqrt((y**2).mean(1))
        result.append(np.where(f > 1e-12 * np.abs(g).max(1), f, 0))
    return np.concatenate(result)


def compute_log_mean(f, q):
    """Equations 5 and 6."""
    f = f[f > 0]
    if abs(q) < 1e-8:
        return np.log(f).mean()
    return np.log(np.mean((f / np.median(f)) ** q)) / q + np.log(np.median(f))


def analyze_image(image, scales, q, detrend="plane", corners=4, mask=None):
    """Equations 7 to 10, with h'(q) by central differences."""
    q = np.asarray(q, float)
    per_scale = [compute_window_fluctuations(image, s, detrend, corners) for s in scales]
    if mask is not None:
        whole = [
            np.concatenate(list(extract_windows(mask, s, corners))).all((1, 2)) for s in scales
        ]
        per_scale = [f[keep] for f, keep in zip(per_scale, whole, strict=True)]

    def table(q):
        return np.array([[compute_log_mean(f, order) for order in q] for f in per_scale])

    def hurst(q):
        return np.polyfit(np.log(scales), table(q), 1)[0]

    h = hurst(q)
    alpha = h + q * (hurst(q + 1e-3) - hurst(q - 1e-3)) / 2e-3
    return {
        "log_fluctuations": table(q),
        "h": h,
        "tau": q * h - 2,
        "alpha": alpha,
        "f": q * (alpha - h) + 2,
        "flat_windows": sum(int((f == 0).sum()) for f in per_scale),
    }
