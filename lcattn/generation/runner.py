"""Runs requests on a model. It checks them from the config alone, and loads weights when told."""

import dataclasses
import os
import random
import secrets
import threading
import weakref
import zlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from lcattn.attn import backends
from lcattn.attn.pattern_files import PatternSet
from lcattn.attn.patterns import Pattern
from lcattn.attn.positions import DualChunk
from lcattn.checkpoints import tensors
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.checks import whole_number
from lcattn.generation import hosts
from lcattn.generation.engine import Engine
from lcattn.generation.memory import Setup
from lcattn.generation.params import Result, Sampling, SamplingParams
from lcattn.generation.policy import Policy
from lcattn.generation.programs import MAX_DECODE_STEPS
from lcattn.generation.prompts import Prompts
from lcattn.generation.request import Request
from lcattn.generation.schedule import Schedule
from lcattn.generation.sizing import Sizer
from lcattn.models.decoder import Decoder, DecoderLayer

type Source = str | os.PathLike[str] | Decoder | Checkpoint


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `LLM`."""

    dtype: DTypeLike = "auto"
    pattern: Pattern | PatternSet | str | None = "auto"
    dual_chunk: DualChunk | str | None = "auto"
    max_model_len: int | None = None
    prefill_step: int | None = None
    tensor_parallel: int | Mesh = 1
    deterministic: bool = False
    backend: str = "auto"
    progress: bool = True


class Runner:
    def __init__(self, model: Source, options: Options, policy: Policy | None = None) -> None:
        """`policy` stands in for the pattern and positions of `options`."""
        source = model if isinstance(model, Decoder | Checkpoint) else Checkpoint.open(model)
        self.checkpoint = checkpoint = source if isinstance(source, Checkpoint) else None
        config = source.config.with_dtype(options.dtype)
        if checkpoint is None and config != source.config:
            raise ValueError(
                f"dtype={config.dtype} is not the Decoder's {source.config.dtype}; leave it unset"
            )
        if not isinstance(options.deterministic, bool):
            raise ValueError(f"deterministic={options.deterministic!r} must be True or False")
        self.policy = policy or Policy.choose(
            config, options.pattern, options.dual_chunk, checkpoint
        )
        self.max_model_len, step = options.max_model_len, options.prefill_step
        if self.max_model_len is not None:
            self.max_model_len = whole_number("max_model_len", self.max_model_len, 2)
            self.policy.check_length(self.max_model_len, f"max_model_len={self.max_model_len:,}")
        step = None if step is None else whole_number("prefill_step", step, 1)

        shards = hosts.choose_shards(config, options.tensor_parallel, options.deterministic)
        device = hosts.local_device(shards)
        self.backend = backends.resolve(options.backend, config.dtype, config.head_dim, device)
        backends.warn_if_slow(options.backend, self.backend, device)
        self.setup = Setup(
            policy=self.policy,
            shards=shards,
            on_gpu=device.platform == "gpu",
            deterministic=options.deterministic,
        )
        loaded = isinstance(source, Decoder) and source._shards.count == shards.count
        self.sizer = Sizer(self.setup, self.max_model_len, step, loaded=loaded)
        self.prompts = Prompts(checkpoint.tokenizer if checkpoint else None, config.vocab_size)
        self.progress = options.progress and hosts.is_first()
        self._source: Decoder | Checkpoint | None = source
        self._eos_ids = checkpoint.eos_ids if checkpoint else ()
        fields = checkpoint.generation_config if checkpoint else {}
        self._defaults = Sampling.from_generation_config(fields)
        self._seeds = random.Random(hosts.from_all(secrets.randbits(64))[0])
        self._weights: list[weakref.ref] = []
        self._lock = threading.RLock()

    def load(
        self, longest: int | None = None, weights: Decoder | None = None, *, cache: bool = True
    ) -> None:
        """Loads the weights or shares `weights`, and allocates a cache for `longest` tokens."""
        layout = self.sizer.initial if longest is None else self.sizer.for_job(longest)
        source, self._source, shards = weights or self._source, None, self.setup.shards
        assert source is not None
        if isinstance(source, Decoder):
            self.model = tensors.moved(source, shards, self.progress)
        else:
            self.model = tensors.place(source.reader(self.progress), shards, self.progress)
        if cache:
            self.engine = Engine(self.model, layout, self.backend.name)

    def describe(self) -> dict[str, Any]:
        """The settings that decide what the model answers, apart from rounding."""
        policy = self.policy
        pattern = str(policy.pattern)
        if isinstance(policy.pattern, PatternSet):
            pattern = f"PatternSet({zlib.crc32(policy.pattern._json().encode()):08x})"
        elif arrays := jax.tree.leaves(policy.pattern):
            pattern += f"({zlib.crc32(b'|'.join(np.asarray(x).tobytes() for x in arrays)):08x})"
        return {
            "model": self.checkpoint and self.checkpoint.fingerprint(),
            "dtype": policy.config.dtype,
            "pattern": pattern + (f" past {policy.dense_up_to}" if policy.dense_up_to else ""),
            "dual_chunk": policy.dual_chunk and list(dataclasses.astuple(policy.dual_chunk)),
            "prefill_step": self.sizer.initial.prefill_step if policy.pattern.looks_ahead else None,
            "deterministic": self.setup.deterministic,
        }

    def request(self, prompt: np.ndarray, params: SamplingParams | None) -> Request:
        """A request to continue `prompt`. Raises ValueError if it is too long."""
        if not isinstance(params, SamplingParams | None):
            raise ValueError(f"params={params!r} must be a lcattn.SamplingParams")
        seed = zlib.crc32(prompt.data) if self.setup.deterministic else self._seeds.getrandbits(64)
        room = (self.max_model_len or self.policy.max_length) - len(prompt)
        sampling = self._defaults.for_request(params or SamplingParams(), room, seed)
        what = f"a prompt of {len(prompt):,} tokens plus max_tokens={sampling.max_tokens:,}"
        self.policy.check_length(len(prompt) + sampling.max_tokens, what, self.max_model_len)
        text = self.prompts.text_stream(prompt, sampling.stop)
        return self._request(prompt, sampling, eos_ids=self._eos_ids, text=text)

    def score(self, prompt: np.ndarray) -> np.ndarray:
        what = f"a prompt of {len(prompt):,} tokens"
        self.policy.check_length(len(prompt), what, self.max_model_len)
        self.finish([request := self._request(prompt, None)])
        request.raise_if_failed()
        return np.concatenate(request.log_probabilities)

    def result(self, request: Request) -> Result:
        request.raise_if_failed()
        return Result(
            text="".join(request.text.pieces) if request.text else None,
            token_ids=request.tokens,
            finish_reason=str(request.finish_reason),
            prompt_tokens=len(request.prompt),
            cached_tokens=request.cached_tokens,
            pattern=str(self.policy.for_prompt(len(request.prompt))),
            backend=self.backend.name,
            density=float(request.pairs[0] / request.pairs[1]),
        )

    def submit(self, requests: Sequence[Request]) -> None:
        """Queues `requests`, with those that share a prefix next to each other."""
        requests = sorted(requests, key=lambda request: request.schedule.keys)
        with self._lock:
            weights = jax.tree.leaves(self.model)
            if [id(old()) for old in self._weights] != list(map(id, weights)):
                self.engine.pool.forget_idle()  # They were filled with other weights.
                self._weights = list(map(weakref.ref, weights))
            self.sizer.make_room(self.engine, requests)
            for request in requests:
                self.engine.add(request)

    def finish(self, requests: Sequence[Request]) -> None:
        """Runs `requests` until each has ended or failed."""
        for _ in self.run(requests, MAX_DECODE_STEPS, whole_job=True):
            pass

    def run(
        self, requests: Sequence[Request], steps: int, *, whole_job: bool
    ) -> Generator[None, None, None]:
        """Steps the engine until `requests` have finished, yielding after each step."""
        if not requests:
            return
        self.submit(requests)
        # A stream's bar covers the prompt alone, since the answer is written where the bar stands.
        total = sum(r.max_length if whole_job else len(r.prompt) for r in requests)
        bar, unfinished, done = self.bar(total=total, unit="tok", unit_scale=True), requests, 0
        try:
            while unfinished:
                with self._lock:
                    self.engine.step(steps)
                done += sum(r.max_length for r in unfinished if r.finish_reason)
                unfinished = [request for request in unfinished if not request.finish_reason]
                bar.update(min(total, done + sum(r.position for r in unfinished)) - bar.n)
                if bar.n == total:
                    bar.close()
                yield
        finally:
            bar.close()
            with self._lock:
                for request in unfinished:
                    self.engine.cancel(request)

    def bar(self, *iterable: Any, **options: Any) -> Any:
        return tqdm(*iterable, disable=not self.progress, delay=1, leave=False, **options)

    def layer_bar(self, title: str) -> Iterator[DecoderLayer]:
        return tensors.progress_bar(list(self.model.layers), title, self.progress)

    def _request(self, prompt: np.ndarray, sampling: Sampling | None, **fields: Any) -> Request:
        schedule = Schedule(
            prompt,
            self.policy,
            self.sizer.initial.prefill_step,
            shares=sampling is not None,
            exact=self.setup.deterministic,
        )
        return Request(prompt=prompt, sampling=sampling, schedule=schedule, **fields)
