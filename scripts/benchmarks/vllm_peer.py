"""vLLM in a process of its own, so that it can take turns with lcattn."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_ENVIRONMENT = {  # FlashInfer and DeepGEMM need not be installed.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
_OPTIONS = {
    "skip_tokenizer_init": True,
    "max_num_seqs": 4,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 6 * 2**30,
}


class Times(NamedTuple):
    prefill: float
    step: float
    version: str


type Generate = Callable[[Sequence[int], int], Times]
"""Takes a prompt and the number of new tokens."""


@contextlib.contextmanager
def started(python: str, model: dict[str, Any] | Path, **options: Any) -> Iterator[Generate]:
    """`python` is the command of an interpreter that has vLLM. It loads in the background.

    `model` is a checkpoint's folder, or a config for random weights.
    """
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(model, dict):
            Path(folder, "config.json").write_text(json.dumps(model))
            model, options = Path(folder), options | {"load_format": "dummy"}
        # Without -P, `kernels.py` in this folder would hide a package that Transformers imports.
        command = [*shlex.split(python), "-P", __file__, str(model), json.dumps(_OPTIONS | options)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | _ENVIRONMENT, **pipes) as process:

            def generate(prompt: Sequence[int], new_tokens: int) -> Times:
                assert process.stdin is not None and process.stdout is not None
                print(json.dumps([prompt, new_tokens]), file=process.stdin, flush=True)
                if not (line := process.stdout.readline()):
                    raise SystemExit("vLLM has ended; its messages are above")
                return Times(*json.loads(line))

            yield generate


def _serve(folder: str, options: dict[str, Any]) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to the standard output.
    import vllm

    engine = vllm.LLM(folder, **options).llm_engine
    for number, (prompt, new_tokens) in enumerate(map(json.loads, sys.stdin)):
        params = vllm.SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
        start, times = time.perf_counter(), []
        engine.add_request(str(number), {"prompt_token_ids": prompt}, params)
        while engine.has_unfinished_requests():
            if any(output.outputs[0].token_ids for output in engine.step()):
                times.append(time.perf_counter())
        step = (times[-1] - times[0]) / max(new_tokens - 1, 1)
        print(json.dumps([times[0] - start, step, vllm.__version__]), file=results, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
