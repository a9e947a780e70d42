"""How often the 95% interval of `coalscope.measure.composition` holds the true fraction.

    python benchmarks/interval_coverage.py [--trials 1000] [--sizes]

Each kind of field is a stationary random pattern whose fraction is known exactly. Specimens are
drawn from a pool of such fields. With --sizes, it is the intervals of `size_statistics` that are
tried, on synthetic coke, against the statistics of the whole pool.
"""

import argparse

import numpy as np
import pandas as pd
from scipy import fft, ndimage, stats

from coalscope.datasets import make_coke_section
from coalscope.measure import Structure, Tally, composition, size_statistics

SIDE = 96


def make_gaussian_field(rng, length, fraction=0.3, between=0.0):
    """A thresholded Gaussian field. `between` is the part of its variance that a field shares."""
    rows, columns = np.broadcast_to(length, 2)
    gain = np.exp(-2 * (np.pi * rows * fft.fftfreq(2 * SIDE)[:, None]) ** 2)
    gain = gain * np.exp(-2 * (np.pi * columns * fft.fftfreq(2 * SIDE)) ** 2)
    noise = fft.rfft2(rng.standard_normal(gain.shape)) * gain[:, : SIDE + 1]
    field = fft.irfft2(noise)[:SIDE, :SIDE] / np.sqrt((gain**2).mean())
    field = field * np.sqrt(1 - between) + rng.standard_normal() * np.sqrt(between)
    return field > stats.norm.isf(fraction)


def make_boolean_model(rng, radius, fraction):
    """Overlapping discs at random positions."""
    y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    probability = 1 - (1 - fraction) ** (1 / (y**2 + x**2 <= radius**2).sum())
    centers = rng.random((SIDE + 2 * radius,) * 2) < probability
    if not centers.any():
        return np.zeros((SIDE, SIDE), bool)
    return ndimage.distance_transform_edt(~centers)[radius:-radius, radius:-radius] <= radius


KINDS = {
    "fine texture (sigma 1/96 of the side)": (0.3, lambda rng: make_gaussian_field(rng, 1)),
    "coarse texture (1/24)": (0.3, lambda rng: make_gaussian_field(rng, 4)),
    "very coarse texture (1/12)": (0.3, lambda rng: make_gaussian_field(rng, 8)),
    "patches half a field wide (1/6)": (0.3, lambda rng: make_gaussian_field(rng, 16)),
    "bands (1/96 by 1/6)": (0.3, lambda rng: make_gaussian_field(rng, (1, 16))),
    "rare class, 2% (1/48)": (0.02, lambda rng: make_gaussian_field(rng, 2, 0.02)),
    "discs 1/6 of the side, 50%": (0.5, lambda rng: make_boolean_model(rng, 8, 0.5)),
    "fields that differ (1/48)": (0.3, lambda rng: make_gaussian_field(rng, 2, between=0.2)),
}


def measure_coverage(make_field, truth, counts, trials, rng, pool=3000):
    """The percentage of trials whose interval holds the truth. No interval counts as a miss."""
    hits = dict.fromkeys(counts, 0)
    population = [Tally.of(make_field(rng)) for _ in range(pool)]
    for _ in range(trials):
        fields = [population[n] for n in rng.choice(pool, max(counts), replace=False)]
        for count in counts:
            row = composition(fields[:count], names={1: "class"}).loc["class"]
            hits[count] += row["low"] <= 100 * truth <= row["high"]
    return {count: 100 * hit / trials for count, hit in hits.items()}


def measure_size_coverage(counts, trials, rng, pool=120):
    population = [
        Structure.of(make_coke_section((360, 480), random_state=rng)[1], 0) for _ in range(pool)
    ]
    truth = size_statistics(population).set_index(["quantity", "weighted_by"])
    columns = {}
    for count in counts:
        tables = [
            size_statistics(population[n] for n in rng.choice(pool, count)) for _ in range(trials)
        ]
        for name in "mean", "median", "p10", "p90":
            low, high = (
                np.array([table[f"{name}_{end}"] for table in tables]) for end in ("low", "high")
            )
            true = truth[name].to_numpy()  # an interval with no upper end is open
            columns[name, count] = 100 * ((low <= true) & ~(true > high)).mean(axis=0)
    return pd.DataFrame(columns, truth.index).sort_index(axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--fields", type=int, nargs="+", default=[1, 2, 3, 5, 20])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sizes", action="store_true")
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    if args.sizes:
        print(measure_size_coverage(args.fields, args.trials, rng).round(1).to_string())
        return
    rows = {
        name: measure_coverage(make_field, truth, args.fields, args.trials, rng)
        for name, (truth, make_field) in KINDS.items()
    }
    print(pd.DataFrame(rows).T.rename_axis(columns="fields").round(1).to_string())


if __name__ == "__main__":
    main()
