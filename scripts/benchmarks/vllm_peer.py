"""vLLM in a process of its own, which can have another Python than lcattn's."""

import contextlib
import json
import os
import pickle
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_ENVIRONMENT = {  # FlashInfer and DeepGEMM need not be installed.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
_OPTIONS = {"skip_tokenizer_init": True, "gpu_memory_utilization": 0.05}


class Times(NamedTuple):
    first_tokens: float  # until every prompt has its first
    seconds: float


class Peer:
    """It has loaded once this is made."""

    def __init__(self, process: Any) -> None:
        self._process = process
        self.version: str = self._reply()

    def generate(
        self, prompts: Sequence[np.ndarray], params: Sequence[Mapping[str, Any]], is_cold: bool
    ) -> Times:
        """`params` are those of vLLM's `SamplingParams`. `is_cold` first empties its cache."""
        pickle.dump((prompts, params, is_cold), self._process.stdin)
        self._process.stdin.flush()
        return Times(*self._reply())

    def _reply(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise SystemExit("vLLM has ended; its messages are above")
        return json.loads(line)


@contextlib.contextmanager
def started(
    python: str, model: dict[str, Any] | Path, cache_gib: int, **options: Any
) -> Iterator[Peer]:
    """`python` is the command of an interpreter that has vLLM. It starts with nothing compiled.

    `model` is a checkpoint's folder, or a config for random weights.
    """
    with tempfile.TemporaryDirectory() as folder:
        options = _OPTIONS | {"kv_cache_memory_bytes": cache_gib * 2**30} | options
        if isinstance(model, dict):
            Path(folder, "config.json").write_text(json.dumps(model))
            model, options = Path(folder), options | {"load_format": "dummy"}
        # Without -P, `kernels.py` in this folder would hide a package that Transformers imports.
        command = [*shlex.split(python), "-P", __file__, str(model), json.dumps(options)]
        environment = {"VLLM_CACHE_ROOT": f"{folder}/cache"} | os.environ | _ENVIRONMENT
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=environment, **pipes) as process:
            yield Peer(process)


def _use_random_quantized_values() -> None:
    """vLLM's random weights leave int4 unset, and round fp8 to almost nothing. A GPU at its power
    limit multiplies zeros faster, so they get the distribution that lcattn's have."""
    import torch
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    def values(like: Any) -> Any:
        return (2 * torch.randn(like.shape, device=like.device)).round().clamp(-7, 7)

    @register_model_loader("dummy")
    class Loader(DummyModelLoader):
        def load_weights(self, model: Any, model_config: Any) -> None:
            super().load_weights(model, model_config)
            for name, parameter in model.named_parameters():
                x, places = parameter.data, range(0, 32, 4)
                if x.dtype == torch.float8_e4m3fn:
                    x.copy_(values(x))
                elif name.endswith("qweight"):
                    x.copy_(sum((values(x).int() + 8) << n for n in places))
                elif name.endswith("qzeros"):
                    x.fill_(sum(8 << n for n in places) - 2**32)


def _serve(folder: str, options: dict[str, Any]) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to the standard output.
    import vllm

    _use_random_quantized_values()
    engine, count = vllm.LLM(folder, **options).llm_engine, 0
    print(json.dumps(vllm.__version__), file=results, flush=True)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        prompts, params, is_cold = pickle.load(sys.stdin.buffer)
        inputs = [{"prompt_token_ids": prompt.tolist()} for prompt in prompts]
        if is_cold:
            engine.reset_prefix_cache()
        start, firsts = time.perf_counter(), dict[str, float]()
        for prompt, own in zip(inputs, params, strict=True):
            sampling = vllm.SamplingParams(**own, ignore_eos=True, detokenize=False)
            sampling.output_kind = vllm.sampling_params.RequestOutputKind.DELTA
            engine.add_request(str(count := count + 1), prompt, sampling)
        while engine.has_unfinished_requests():
            for output in engine.step():
                firsts.setdefault(output.request_id, time.perf_counter())
        times = [max(firsts.values()) - start, time.perf_counter() - start]
        print(json.dumps(times), file=results, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
