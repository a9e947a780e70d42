import os
import subprocess
import sys

FIT_SCRIPT = """
import numpy as np
from coalscope import CokeNetSegmenter

image = np.arange(1024, dtype=np.uint16).reshape(32, 32)
model = CokeNetSegmenter("unet", widths=(2, 2), max_steps=1, validation_fraction=0)
model.fit([image], [image % 2])
"""


def test_training_step_is_cached_across_processes(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for seed in "12":
        environment = os.environ | settings | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", FIT_SCRIPT], env=environment, check=True)
    assert len(list(tmp_path.glob("*train_step*-cache"))) == 1
