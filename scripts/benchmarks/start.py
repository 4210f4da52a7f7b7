"""Times `lcattn generate` from start to exit, with an empty and a warm compilation cache.

Arguments go to the command, so `--model FOLDER` names another model.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

COMMAND = ["generate", "--prompt", "Why is the sky blue?", "--max-tokens", "40"]


def seconds(cache: str) -> float:
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "lcattn", *COMMAND, *sys.argv[1:]],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache},
        check=True,
    )
    return time.perf_counter() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        cold, *warm = (seconds(folder) for _ in range(4))
    print(f"empty cache {cold:.1f} s | warm cache {statistics.median(warm):.1f} s")
