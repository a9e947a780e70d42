"""What the benchmarks share: time, memory, fresh processes and random images."""

import argparse
import ast
import json
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np

RNG = np.random.default_rng(0)


def time_call(function, *arguments, **options):
    """Return a call's result, and how long it took."""
    start_time = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start_time


def measure_seconds(function, *arguments, **options):
    """Return how long a call takes."""
    return time_call(function, *arguments, **options)[1]


def read_peak_mib():
    """Read Linux's high-water mark. `getrusage` would start from the parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def run_in_subprocess(function, *arguments):
    """Make a call that pays for its own imports and compilation, and has its own peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare_models(description, run, models, sets, max_time):
    """Read the command line, and print `run(arguments, set, seed, model)` for each, as JSON."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=sets)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--max-time", type=float, default=max_time)
    parser.add_argument("--score-on", choices=["test", "validation"], default="test")
    parser.add_argument(
        "--options", type=ast.literal_eval, default={}, help="as \"{'max_steps': 600}\""
    )
    arguments = parser.parse_args()
    for job in product(arguments.sets, arguments.seeds, arguments.models):
        print(json.dumps(run_in_subprocess(run, arguments, *job)), flush=True)


def make_noise(*shape):
    """Return 8-bit pixels that no earlier call has returned, so that no cache holds them."""
    return RNG.integers(1, 256, shape, dtype=np.uint8)
