"""Turns prompts into requests, and ended requests into results. It needs no weights."""

import dataclasses
import functools
import hashlib
import random
import secrets
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from lcattn import distributed
from lcattn.attn.patterns import ModelPattern
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.engine.config import EngineConfig
from lcattn.engine.frontend.detokenizer import Detokenizer
from lcattn.engine.frontend.params import Result, Sampling, SamplingParams
from lcattn.engine.frontend.prompts import CONTEXT_TOKENS, Prompts
from lcattn.engine.memory.sizing import MemoryPlanner
from lcattn.engine.request import Request
from lcattn.engine.sampling.constraints import Constraint, Grammars, MinTokens, answer_rule
from lcattn.engine.scheduler.policy import Policy
from lcattn.engine.scheduler.prefill_plan import PrefillPlan

_RECALL_MARGIN = 0.05


class Processor:
    def __init__(
        self, config: EngineConfig, planner: MemoryPlanner, checkpoint: Checkpoint | None
    ) -> None:
        self._config, self._planner, self._checkpoint = config, planner, checkpoint
        self._vocab_size = config.policy.config.vocab_size
        self.prompts = Prompts(checkpoint.tokenizer if checkpoint else None, self._vocab_size)
        self._eos_ids = frozenset(checkpoint.eos_ids if checkpoint else ())
        fields = checkpoint.generation_config if checkpoint else {}
        self.defaults = Sampling.from_generation_config(fields)
        self.openai_temperature = SamplingParams(
            temperature=fields.get("temperature") or 1
        ).temperature
        """For OpenAI's bodies, which sample whatever the checkpoint's `do_sample` says."""
        self._seeds = random.Random(distributed.from_all(secrets.randbits(64))[0])

    def policy(self, pattern: ModelPattern | str | None = None) -> Policy:
        """The model's own, or that with another pattern."""
        own = self._config.policy
        if pattern is None:
            return dataclasses.replace(own, pattern=own.pattern.as_it_stands())
        chosen = Policy.choose(own.config, pattern, own.dual_chunk, self._checkpoint)
        return dataclasses.replace(chosen, any_length=own.any_length)

    @functools.cached_property
    def grammars(self) -> Grammars:
        tokenizer = self.prompts.tokenizer("constrained output")
        return Grammars(tokenizer, self._vocab_size, self._eos_ids)

    def room(self, prompt: np.ndarray, policy: Policy) -> int:
        """The most tokens that an answer can have."""
        return min(self._config.max_model_len or policy.max_length, policy.max_length) - len(prompt)

    def sampling(
        self, prompt: np.ndarray, params: SamplingParams | None, policy: Policy
    ) -> Sampling:
        """Settles every field. Raises ValueError if they do not suit the model or the prompt."""
        if not isinstance(params, SamplingParams | None):
            raise ValueError(f"params={params!r} must be a lcattn.SamplingParams")
        config = self._config
        seed = config.batching.default_seed(prompt, self._seeds)
        room = self.room(prompt, policy)
        sampling = self.defaults.for_request(params or SamplingParams(), room, seed)
        sampling.check(self._vocab_size)
        if sampling.stop:
            self.prompts.tokenizer("a stop string")
        what = f"a prompt of {len(prompt):,} tokens plus max_tokens={sampling.max_tokens:,}"
        policy.check_length(len(prompt) + sampling.max_tokens, what, config.max_model_len)
        return sampling

    def grammar(self, sampling: Sampling, given: str | None = None) -> str | None:
        """`given`, or else that of the sampling fields. Raises ValueError if it is wrong."""
        if given is None and (
            rule := answer_rule(sampling.json_schema, sampling.regex, sampling.choice)
        ):
            given = f"start: {rule}"
        if given is not None:
            if sampling.ignore_eos:
                raise ValueError("a constrained answer must be able to end; leave out ignore_eos")
            if sampling.min_tokens:
                raise ValueError("a constrained answer must be able to end; leave out min_tokens")
            self.grammars.constraint(given)
        return given

    def to_generate(
        self,
        prompt: np.ndarray,
        params: SamplingParams | None,
        policy: Policy | None = None,
        *,
        is_chat: bool = False,
        grammar: str | None = None,
        shown: Collection[str] = (),
        namespace: bytes = b"",
    ) -> list[Request]:
        """A request for each sample. They share a plan, and so the prompt's prefill.

        The special tokens `shown` are kept in their text. Cached pages are shared only within a
        `namespace`.
        """
        policy = policy or self._config.policy
        sampling = self.sampling(prompt, params, policy)
        plan, call = self._plan(prompt, policy, shares=True, namespace=namespace), object()
        grammar = self.grammar(sampling, grammar)
        stop_ids = frozenset(sampling.stop_token_ids).union(
            () if sampling.ignore_eos else self._eos_ids
        )

        def text() -> Detokenizer:
            tokenizer, before = (
                self.prompts.tokenizer("text"),
                [] if is_chat else prompt[-CONTEXT_TOKENS:].tolist(),
            )
            specials = shown if sampling.skip_special_tokens else tokenizer.special_tokens.values()
            text = Detokenizer(tokenizer, before, sampling.stop, specials, sampling.min_tokens)
            if grammar is not None:
                text.drop_unfinished_character()
            return text

        def constraint() -> Constraint | None:
            if sampling.min_tokens:
                return MinTokens(sampling.min_tokens, stop_ids, self._vocab_size)
            return None if grammar is None else self.grammars.constraint(grammar)

        return [
            Request(
                plan=plan,
                sampling=dataclasses.replace(sampling, seed=_seed_of_sample(sampling.seed, n)),
                stop_ids=stop_ids,
                text=text() if self.prompts.has_tokenizer else None,
                constraint=constraint(),
                call=call,
            )
            for n in range(sampling.n)
        ]

    def to_score(
        self, prompt: np.ndarray, policy: Policy | None = None, num_top: int = 0
    ) -> Request:
        """A request for every token after the first, and the `num_top` likeliest in its place."""
        policy = policy or self._config.policy
        self.check_prompt(prompt, policy)
        plan = self._plan(prompt, policy, shares=False)
        return Request(plan=plan, first_scored=1, num_top=min(num_top, self._vocab_size))

    def check_prompt(self, prompt: np.ndarray, policy: Policy | None = None) -> None:
        what, policy = f"a prompt of {len(prompt):,} tokens", policy or self._config.policy
        policy.check_length(len(prompt), what, self._config.max_model_len)

    def to_score_continuations(
        self, context: np.ndarray, continuations: Sequence[np.ndarray], policy: Policy
    ) -> list[Request]:
        """A request for each. They share a plan, and so the context's prefill."""
        longest = max(map(len, continuations), default=0)
        what = f"a context of {len(context):,} tokens plus a continuation of {longest:,}"
        policy.check_length(len(context) + longest, what, self._config.max_model_len)
        plan = self._plan(context, policy, shares=True)
        return [
            Request(plan=plan, tokens=ids.tolist(), first_scored=len(context))
            for ids in continuations
        ]

    def result(self, samples: Sequence[Request]) -> Result:
        """The answer to one prompt. Raises the error of any sample that failed."""
        first, *others = map(self._result, samples)
        return dataclasses.replace(first, _other_samples=tuple(others))

    def describe(self) -> dict[str, Any]:
        """The settings that decide what the model answers, apart from rounding."""
        policy = self._config.policy
        pattern = policy.pattern.fingerprint()
        step = self._planner.prefill_step(policy)
        stored = self._checkpoint and self._checkpoint.config.weight_formats
        is_requantized = policy.config.weight_formats and not stored
        return {
            "model": self._checkpoint and self._checkpoint.fingerprint(self._config.progress),
            "dtype": policy.config.dtype,
            "quantization": "fp8" if is_requantized else None,
            "kv_cache_dtype": self._config.cache_dtype and "fp8",
            "attention_dtype": "fp8" if self._config.in_fp8 else None,
            "pattern": f"{pattern} past {policy.dense_up_to}" if policy.dense_up_to else pattern,
            "dual_chunk": policy.dual_chunk and list(dataclasses.astuple(policy.dual_chunk)),
            "prefill_step": step if policy.pattern.looks_ahead else None,
            "deterministic": self._config.deterministic,
        }

    def _plan(
        self, prompt: np.ndarray, policy: Policy, *, shares: bool, namespace: bytes = b""
    ) -> PrefillPlan:
        step, exact = self._planner.prefill_step(policy), self._config.batching.is_invariant
        return PrefillPlan(prompt, policy, step, shares=shares, exact=exact, namespace=namespace)

    def _result(self, request: Request) -> Result:
        request.raise_if_failed()
        assert request.counts is not None and request.sampling is not None
        asked, counts = request.sampling.logprobs is not None, request.counts.total()
        return Result(
            text="".join(request.text.pieces) if request.text else None,
            token_ids=request.tokens,
            finish_reason=str(request.finish_reason),
            prompt_tokens=len(request.prompt),
            cached_tokens=request.cached_tokens,
            pattern=str(request.plan.pattern),
            backend=self._config.backend.name,
            density=counts.pairs / counts.dense_pairs,
            estimated_recall=estimated_recall(request),
            logprobs=[own for own, _ in request.logprobs] if asked else None,
            top_logprobs=[top for _, top in request.logprobs] if asked else None,
            draft_tokens=request.draft_tokens,
            accepted_tokens=request.accepted_tokens,
            _token_spans=request.text.spans if request.text and asked else (),
        )


def estimated_recall(request: Request) -> float | None:
    """What the pattern expects to have kept of the prompt's attention. Warns if it is low."""
    if request.counts is None or not (counts := request.counts.total()).estimated:
        return None
    pattern, recall = request.plan.pattern, counts.recalled / counts.estimated
    if pattern.wanted_recall is not None and recall < pattern.wanted_recall - _RECALL_MARGIN:
        warnings.warn(
            f"{pattern} kept an estimated recall of {recall:.2f}, so the answer may have missed "
            "part of the prompt; raise max_density",
            stacklevel=2,
        )
    return recall


def _seed_of_sample(seed: int, n: int) -> int:
    """The first sample is what `n=1` gives. The others do not repeat those of the next seed."""
    if n == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {n}".encode()).digest()[:8])
