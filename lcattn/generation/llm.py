"""`LLM`: a loaded model with generate, chat, stream and score."""

import dataclasses
import os
import threading
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from lcattn.attn import backends
from lcattn.attn.checks import whole_number
from lcattn.attn.pattern_files import PatternSet
from lcattn.attn.patterns import Pattern
from lcattn.attn.positions import DualChunk
from lcattn.checkpoints.checkpoint import DEFAULT_MODEL, Checkpoint
from lcattn.checkpoints.tokenizer import Conversation, Tokenizer
from lcattn.checkpoints.weights import load_decoder
from lcattn.generation.engine import MAX_RUNNING, Engine
from lcattn.generation.params import Result, Sampling, SamplingParams
from lcattn.generation.policy import Policy
from lcattn.generation.programs import MAX_DECODE_STEPS
from lcattn.generation.prompts import Prompt, as_list, token_ids
from lcattn.generation.request import Request
from lcattn.generation.sizing import Sizer
from lcattn.generation.stream import Stream
from lcattn.generation.text import TextStream
from lcattn.models.config import DTYPES, ModelConfig
from lcattn.models.decoder import Decoder

type _Params = SamplingParams | Sequence[SamplingParams] | None

_STREAM_STEPS = 4


class LLM:
    """A model on the default device, with its cache.

    Args:
        model: a hub id, a Hugging Face folder, or a `lcattn.models.Decoder`.
        dtype: "bfloat16", "float16" or "float32"; "auto" is the checkpoint's.
        pattern: the attention pattern for every prompt, or a `PatternSet`. "auto" uses the
            checkpoint's pattern file, if it has one, for prompts past its threshold.
        dual_chunk: a `DualChunk` to read past the trained length; "auto" is the checkpoint's, and
            None or "off" is plain RoPE.
        max_model_len: the most tokens in a prompt and its answer. The cache is allocated for it
            at once. Left unset, the cache grows when a prompt needs it to, which recompiles.
        prefill_step: the prompt tokens that go through the model together; by default, what suits
            the free memory. Estimated patterns depend on it, and dense results do not.
        backend: "auto", "pallas" or "xla".
        progress: whether slow work shows a bar on standard error.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Decoder = DEFAULT_MODEL,
        *,
        dtype: DTypeLike = "auto",
        pattern: Pattern | PatternSet | str | None = "auto",
        dual_chunk: DualChunk | str | None = "auto",
        max_model_len: int | None = None,
        prefill_step: int | None = None,
        backend: str = "auto",
        progress: bool = True,
    ) -> None:
        source = model if isinstance(model, Decoder | Checkpoint) else Checkpoint.open(model)
        checkpoint = source if isinstance(source, Checkpoint) else None
        config = with_dtype(source.config, dtype)
        if checkpoint is None and config != source.config:
            raise ValueError(
                f"dtype={config.dtype} is not the Decoder's {source.config.dtype}; leave it unset"
            )
        self._policy = Policy.choose(
            config, pattern, dual_chunk, lambda: checkpoint and checkpoint.patterns
        )
        if max_model_len is not None:
            max_model_len = whole_number("max_model_len", max_model_len, 2)
            self._policy.check_length(max_model_len, f"max_model_len={max_model_len:,}")
        if prefill_step is not None:
            prefill_step = whole_number("prefill_step", prefill_step, 1)
        device = backends.default_device()
        self._backend = backends.resolve(backend, config.dtype, config.head_dim, device)
        backends.warn_if_slow(backend, self._backend, device)
        self._max_model_len, self._progress = max_model_len, progress
        self._tokenizer = checkpoint and checkpoint.tokenizer
        self._eos_ids = checkpoint.eos_ids if checkpoint else ()
        self._defaults = Sampling.from_generation_config(
            checkpoint.generation_config if checkpoint else {}
        )
        self._lock = threading.RLock()

        self._sizer = Sizer(self._policy, device, max_model_len, prefill_step)
        layout = self._sizer.initial(weights_loaded=checkpoint is None)
        if isinstance(source, Checkpoint):
            source = load_decoder(source.weight_files(progress), config, progress)
        self._model = source
        self._engine: Engine | None = Engine(source, layout, self._backend.name)

    @property
    def model(self) -> Decoder:
        """The Flax module."""
        return self._model

    @property
    def config(self) -> ModelConfig:
        return self._model.config

    @property
    def backend(self) -> backends.BackendChoice:
        """Which back end attention runs on, and why."""
        return self._backend

    def generate(self, prompts: Prompt | Sequence[Prompt], params: _Params = None) -> list[Result]:
        """Continues one prompt or several, each a string or a list of token ids.

        `params` serves all the prompts, or is a list with one for each. Every prompt is checked
        before any is run.
        """
        return self._generate([self._token_ids(prompt) for prompt in as_list(prompts)], params)

    def chat(
        self, messages: Conversation | Sequence[Conversation], params: _Params = None
    ) -> list[Result]:
        """Answers one conversation or several, through the checkpoint's chat template."""
        if not isinstance(messages, list | tuple):
            raise ValueError("messages must be a list like [{'role': 'user', 'content': 'Hi'}]")
        several = all(isinstance(item, list | tuple) for item in messages)
        conversations: Any = messages if several else [messages]
        return self._generate([self._chat_ids(each) for each in conversations], params)

    def stream(self, prompt: Prompt | Conversation, params: SamplingParams | None = None) -> Stream:
        """An iterator over the answer to one prompt or conversation, in pieces of text."""
        self._need_tokenizer("stream()")
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        ids = self._chat_ids(prompt) if is_chat else self._token_ids(prompt)  # type: ignore[arg-type]
        return Stream(self._stream(self._request(ids, params)))

    def score(self, prompt: Prompt) -> np.ndarray:
        """Each token's log-probability given those before it: float32 [n - 1]."""
        request = Request(prompt=self._token_ids(prompt), sampling=None)
        self._check_length(request.max_length, f"a prompt of {request.max_length:,} tokens")
        self._finish([request])
        return np.concatenate(request.log_probabilities)

    def _generate(self, prompts: list[np.ndarray], params: _Params) -> list[Result]:
        each = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(
                f"got {len(each)} params for {len(prompts)} prompts; give one, or one each"
            )
        requests = [self._request(*pair) for pair in zip(prompts, each, strict=True)]
        self._finish(requests)
        return [self._result(request) for request in requests]

    def _stream(self, request: Request) -> Generator[str, None, Result]:
        assert request.text is not None
        steps = self._run([request], _STREAM_STEPS, whole_job=False)
        sent = 0
        try:
            for _ in steps:
                while sent < len(request.text.pieces):
                    sent += 1
                    yield request.text.pieces[sent - 1]
            yield from request.text.pieces[sent:]
        finally:
            steps.close()
        return self._result(request)

    def _finish(self, requests: list[Request]) -> None:
        for _ in self._run(requests, MAX_DECODE_STEPS, whole_job=True):
            pass

    def _run(
        self, requests: list[Request], steps: int, *, whole_job: bool
    ) -> Generator[None, None, None]:
        """Steps the engine until `requests` have finished, yielding after each step."""
        if not requests:
            return
        with self._lock:
            engine = self._engine_for([request.max_length for request in requests])
            for request in requests:
                engine.add(request)
        # A stream's bar covers the prompt alone, since the answer is written where the bar stands.
        total = sum(r.max_length if whole_job else len(r.prompt) for r in requests)
        bar = tqdm(
            total=total,
            unit="tok",
            unit_scale=True,
            disable=not self._progress,
            delay=1,
            leave=False,
        )
        unfinished, finished_tokens = requests, 0
        try:
            while unfinished:
                with self._lock:
                    engine.step(steps)
                for request in unfinished:
                    if request.error is not None:
                        raise request.error
                finished_tokens += sum(r.max_length for r in unfinished if r.finish_reason)
                unfinished = [request for request in unfinished if not request.finish_reason]
                bar.update(min(total, finished_tokens + sum(r.cached for r in unfinished)) - bar.n)
                if bar.n == total:
                    bar.close()
                yield
        finally:
            bar.close()
            with self._lock:
                for request in unfinished:
                    engine.cancel(request)

    def _engine_for(self, lengths: list[int]) -> Engine:
        """The engine, rebuilt first if these sequences call for a larger cache."""
        layout = self._sizer.grown(self._engine, sorted(lengths)[-MAX_RUNNING:])
        if layout is not None:
            self._engine = None  # Frees the old cache before the new one is allocated.
            self._engine = Engine(self._model, layout, self._backend.name)
        assert self._engine is not None
        return self._engine

    def _request(self, prompt: np.ndarray, params: SamplingParams | None) -> Request:
        if not isinstance(params, SamplingParams | None):
            raise ValueError(f"params={params!r} must be a lcattn.SamplingParams")
        limit = self._max_model_len or self._policy.max_length
        sampling = self._defaults.for_request(params or SamplingParams(), room=limit - len(prompt))
        self._check_length(len(prompt) + sampling.max_tokens, describe(len(prompt), sampling))
        text = None
        if self._tokenizer is not None or sampling.stop:
            decode = self._need_tokenizer("a stop string").decode
            text = TextStream(decode, prompt[-16:].tolist(), sampling.stop)
        return Request(prompt=prompt, sampling=sampling, eos_ids=self._eos_ids, text=text)

    def _result(self, request: Request) -> Result:
        return Result(
            text=request.text and "".join(request.text.pieces),
            token_ids=request.tokens,
            finish_reason=str(request.finish_reason),
            prompt_tokens=len(request.prompt),
            pattern=str(self._policy.for_prompt(len(request.prompt))),
            backend=self._backend.name,
            density=float(request.pairs[0] / request.pairs[1]),
        )

    def _check_length(self, length: int, what: str) -> None:
        self._policy.check_length(length, what, self._max_model_len)

    def _token_ids(self, prompt: Prompt) -> np.ndarray:
        if isinstance(prompt, str):
            prompt = self._need_tokenizer("a text prompt").encode(prompt)
        return token_ids(prompt, self.config.vocab_size)

    def _chat_ids(self, messages: Conversation) -> np.ndarray:
        return self._token_ids(self._need_tokenizer("a conversation").encode_chat(messages))

    def _need_tokenizer(self, what: str) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(
                f"{what} needs a tokenizer, and this model has no tokenizer.json; use token ids"
            )
        return self._tokenizer


def describe(prompt_len: int, sampling: Sampling) -> str:
    return f"a prompt of {prompt_len:,} tokens plus max_tokens={sampling.max_tokens:,}"


def with_dtype(config: ModelConfig, dtype: DTypeLike) -> ModelConfig:
    """`config` in the dtype that the user asked for."""
    if isinstance(dtype, str) and dtype == "auto":
        return config
    try:
        return dataclasses.replace(config, dtype=jnp.dtype(dtype).name)
    except (TypeError, ValueError):
        raise ValueError(f"dtype={dtype!r} must be auto, {', '.join(DTYPES)}") from None
