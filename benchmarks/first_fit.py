"""CPU seconds of a process's first and second `fit` of ten steps, with no cached kernels.

python benchmarks/first_fit.py DATA/lumenstone/train
"""

import sys
import time
from pathlib import Path

import jax

from coalscope import CokeNetSegmenter, io

jax.config.update("jax_enable_compilation_cache", False)
directory = Path(sys.argv[1])
X, y = io.read_pairs(directory / "images", directory / "masks")
for seed, name in enumerate(["first", "second"]):
    start_time = time.process_time()
    CokeNetSegmenter(max_steps=10, random_state=seed, verbose=False).fit(X, y)
    print(f"{name} fit: {time.process_time() - start_time:.1f} CPU seconds")
