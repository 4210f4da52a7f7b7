"""`LLM`: a loaded model, to generate with, score with, analyze and save."""

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from lcattn import distributed
from lcattn.analysis import layers, recall, ruler
from lcattn.analysis.haystack import Haystack
from lcattn.analysis.report import Analysis
from lcattn.analysis.ruler import Evaluation
from lcattn.analysis.ruler_tasks import MANY_QUESTIONS
from lcattn.attn.backends import BackendChoice
from lcattn.attn.patterns import ModelPattern, PatternSet
from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.checkpoints import saving, tensors
from lcattn.checkpoints.hub import DEFAULT_MODEL
from lcattn.checkpoints.text.chat_template import ChatOptions, Conversation, Tools
from lcattn.checkpoints.text.tokenizer import Tokenizer
from lcattn.checks import whole_number
from lcattn.engine.config import EngineArgs
from lcattn.engine.engine import Engine
from lcattn.engine.frontend.calls import Stream, run_to_end
from lcattn.engine.frontend.params import Result, SamplingParams, ScoredContinuation
from lcattn.engine.frontend.prompts import Prompt, as_list
from lcattn.engine.request import Request
from lcattn.files import local_path
from lcattn.models import module_tree
from lcattn.models.config import ModelConfig
from lcattn.models.decoder import Decoder

type _Params = SamplingParams | Sequence[SamplingParams] | None
type _Pattern = ModelPattern | str | None

_SETTINGS = {field.name for field in dataclasses.fields(EngineArgs)}


class LLM:
    """A model on one device or several, with its cache.

    Args:
        model: a hub id, a Hugging Face folder, a folder from `save`, or a `models.Decoder`.
        revision: a hub model's branch, tag or commit.
        tokenizer: a hub id or a folder, to take the tokenizer and chat template from there.
        adapter: a hub id or a folder with a LoRA adapter from PEFT.
        dtype: "bfloat16", "float16" or "float32"; "auto" is the checkpoint's.
        quantization: "auto" is the checkpoint's; "fp8" quantizes a 16-bit one while it loads.
        kv_cache_dtype: "auto" is `dtype`; "fp8" rounds cached keys and values to one byte each.
        attention_dtype: "fp8" runs the attention of long chunks on Hopper's fp8 tensor cores.
        pattern: the attention pattern for every prompt, a `Mixed` or a `PatternSet`. "auto" uses
            the checkpoint's pattern file, if it has one, for prompts past its threshold.
        dual_chunk: a `DualChunk` to read past the trained length; "auto" is the checkpoint's, and
            None or "off" is plain RoPE.
        max_model_len: the most tokens in a prompt and its answer. The cache is allocated for one
            such at once. It grows when a longer prompt or a batch needs it to, which recompiles.
        prefill_step: the prompt tokens that go through the model together; by default, what suits
            the free memory. Vertical-slash results depend on it, and dense results do not.
        tensor_parallel: the number of devices to split the model over, or a `Mesh` of them.
        context_parallel: the number of such splits that share each sequence's cache and work.
        data_parallel: the number of replicas of all that, which share the requests.
        pipeline_parallel: the number of stages that split a replica's layers among them.
        cache_dir: a folder that keeps prompts' pages for later processes. What they said can be
            recovered from it.
        cache_dir_gib: its limit; by default 64, or half of the disk's free space if that is less.
        host_cache_gib: the host memory for documents that leave the device; by default 8, or an
            eighth of what is free if that is less.
        speculation: how tokens are drafted, so that one step verifies several: "lookup", "self",
            "mtp" or "off". "auto" uses the first two where they pay.
        deterministic: whether a request's tokens must not depend on its batch, on the cache or on
            the process. It is slower.
        backend: "auto", "pallas", "pallas-portable" or "xla".
        progress: whether slow work shows a bar on standard error.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Decoder = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        dtype: DTypeLike = "auto",
        quantization: str = "auto",
        kv_cache_dtype: str = "auto",
        attention_dtype: str = "auto",
        pattern: ModelPattern | str | None = "auto",
        dual_chunk: DualChunk | str | None = "auto",
        max_model_len: int | None = None,
        prefill_step: int | None = None,
        tensor_parallel: int | Mesh = 1,
        context_parallel: int = 1,
        data_parallel: int = 1,
        pipeline_parallel: int = 1,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_gib: float | None = None,
        host_cache_gib: float | None = None,
        speculation: str = "auto",
        deterministic: bool = False,
        backend: str = "auto",
        progress: bool = True,
    ) -> None:
        args = EngineArgs(
            revision=revision,
            tokenizer=tokenizer,
            adapter=adapter,
            dtype=dtype,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
            attention_dtype=attention_dtype,
            pattern=pattern,
            dual_chunk=dual_chunk,
            max_model_len=max_model_len,
            prefill_step=prefill_step,
            tensor_parallel=tensor_parallel,
            context_parallel=context_parallel,
            data_parallel=data_parallel,
            pipeline_parallel=pipeline_parallel,
            cache_dir=cache_dir,
            cache_dir_gib=cache_dir_gib,
            host_cache_gib=host_cache_gib,
            speculation=speculation,
            deterministic=deterministic,
            backend=backend,
            progress=progress,
        )
        self._engine = Engine(model, args)
        self._processor, self._prompts = self._engine.processor, self._engine.processor.prompts
        self._engine.load()

    def __reduce__(self) -> NoReturn:
        """This also keeps `digest` out of the engine, when a user's pattern holds an LLM."""
        raise TypeError("an LLM cannot be pickled or copied; use llm.save(DIR), or LLM(llm.model)")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            ways = ", or pass pattern= to one call" if name == "pattern" else ""
            raise AttributeError(
                f"{name} is fixed when a model loads; use LLM(llm.model, {name}=...){ways}"
            )
        super().__setattr__(name, value)

    @property
    def model(self) -> Decoder:
        """The Flax module."""
        return self._engine.model

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    @property
    def backend(self) -> BackendChoice:
        """Which back end attention runs on, and why."""
        return self._engine.config.chosen.choice

    @property
    def tokenizer(self) -> Tokenizer:
        """The checkpoint's, with `encode`, `decode` and `apply_chat_template`."""
        return self._prompts.tokenizer("llm.tokenizer")

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: _Params = None, pattern: _Pattern = None
    ) -> list[Result]:
        """Continues one prompt or several, each a string or a list of token ids.

        `params` serves all the prompts, or is a list with one for each. `pattern` replaces the
        model's own for this call. Every prompt is checked before any is run. If some logits are not
        finite, the other prompts still finish, and the FloatingPointError has their answers as
        `.results`.
        """
        ids = list(map(self._prompts.plain, as_list(prompts)))
        samples = self._requests(ids, params, pattern, is_chat=False)
        run_to_end(self._engine, list(itertools.chain(*samples)))
        return self._results(samples)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: _Params = None,
        pattern: _Pattern = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        allow_special_tokens: bool = False,
        continue_final_message: bool = False,
    ) -> list[Result]:
        """Answers one conversation or several, through the checkpoint's chat template.

        The template is given `tools`, as JSON schemas, and `chat_template_kwargs`. Special tokens
        inside the messages stay text, unless `allow_special_tokens` makes them control tokens.
        With `continue_final_message`, the answer goes on from the last message.
        """
        options = ChatOptions(
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            allow_special_tokens=allow_special_tokens,
            continue_final_message=continue_final_message,
        )
        if not isinstance(messages, list | tuple):
            raise ValueError("messages must be a list like [{'role': 'user', 'content': 'Hi'}]")
        several = all(isinstance(item, list | tuple) for item in messages)
        conversations: Any = messages if several else [messages]
        ids = [self._prompts.chat(conversation, options) for conversation in conversations]
        samples = self._requests(ids, params, pattern, is_chat=not continue_final_message)
        run_to_end(self._engine, list(itertools.chain(*samples)))
        return self._results(samples)

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        pattern: _Pattern = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        allow_special_tokens: bool = False,
    ) -> Stream:
        """An iterator over the answer to one prompt or conversation, in pieces of text.

        Of `n` samples it gives the first, and its `result` has them all. The keyword arguments
        are those of `chat`.
        """
        self._prompts.tokenizer("stream()")
        options = ChatOptions(
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            allow_special_tokens=allow_special_tokens,
        )
        given: Any = prompt
        is_chat = isinstance(given, list | tuple) and any(isinstance(x, Mapping) for x in given[:1])
        if not is_chat:
            options.check_unused("this prompt is not a conversation")
        ids = self._prompts.chat(given, options) if is_chat else self._prompts.plain(given)
        policy = self._processor.policy(pattern)
        samples = self._processor.to_generate(ids, params, policy, is_chat=is_chat)
        return Stream(self._engine, samples)

    def score(self, prompt: Prompt, pattern: _Pattern = None) -> np.ndarray:
        """Each token's log-probability given those before it: float32 [n - 1]."""
        policy = self._processor.policy(pattern)
        request = self._processor.to_score(self._prompts.plain(prompt), policy)
        run_to_end(self._engine, [request])
        request.raise_if_failed()
        return request.scores.logprobs

    def score_continuations(
        self, context: Prompt, continuations: Sequence[Prompt], pattern: _Pattern = None
    ) -> list[ScoredContinuation]:
        """Scores each continuation as if it were generated, on one prefill of `context`."""
        ids = self._prompts.plain(context)
        endings = [self._prompts.continuation(ids, x) for x in as_list(continuations)]
        policy = self._processor.policy(pattern)
        requests = self._processor.to_score_continuations(ids, endings, policy)
        run_to_end(self._engine, requests)
        for request in requests:
            request.raise_if_failed()
        return [
            ScoredContinuation(
                token_ids=x.tokens,
                logprobs=x.scores.logprobs,
                is_greedy=bool(x.scores.is_likeliest.all()),
            )
            for x in requests
        ]

    def analyze(self, prompt: Prompt, pattern: _Pattern = None) -> Analysis:
        """Measures a pattern against dense attention, head by head; by default the model's own.

        Every layer is given the dense model's input, and the prompt runs as a single step.
        """
        chosen = recall.chosen(self._engine, pattern)
        return recall.analyze(self._engine, self._prompts.plain(prompt), chosen)

    def evaluate(
        self,
        patterns: _Pattern | Sequence[_Pattern] | Mapping[str, _Pattern],
        lengths: int | Sequence[int],
        *,
        text: str | None = None,
        tasks: Sequence[str] = tuple(MANY_QUESTIONS),
        trials: int = 4,
        questions: int = 48,
        seed: int = 0,
    ) -> Evaluation:
        """Counts the answers that each pattern keeps, against dense attention.

        For each task and length there are `trials` documents, made from `text` or from plain
        sentences, with `questions` on each. A mapping gives the patterns' names. It empties the
        cache.
        """
        work, engine = ruler.Workload.checked(tasks, lengths, trials, questions), self._engine
        policies = ruler.named_policies(self._processor, patterns)
        longest = max(work.lengths)
        for policy in policies.values():
            policy.check_length(longest, f"{longest:,} tokens", engine.config.max_model_len)
        haystack = Haystack(self._prompts, text, longest, whole_number("seed", seed, 0))
        settings = [ruler.Setting(name, engine, policy) for name, policy in policies.items()]
        name = engine.checkpoint.name if engine.checkpoint else "a Decoder"
        return Evaluation({"model": name} | ruler.run(settings, haystack, work))

    def qkv(self, prompt: Prompt, layer: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """One layer's q, k and v in the dense model, before RoPE, as `attention` takes them."""
        ids = self._prompts.plain(prompt)
        q, k, v = (x[:, : len(ids)] for x in layers.inputs_of(self._engine, ids, layer).qkv)
        return q, k, v

    def clear_cache(self) -> None:
        """Forgets the cached prefixes on the devices and in host memory, but not in `cache_dir`."""
        self._engine.clear_cache()

    def save(self, folder: str | os.PathLike[str], format: str = "orbax") -> None:
        """Writes the model to a new folder. `LLM(folder)` restores it on any mesh.

        Its tokenizer, its dual chunk setting and any pattern file go with it, and LoRA is merged
        into its weights. "safetensors" dequantizes them, and writes what Transformers loads.
        "peft" writes the LoRA alone, as an adapter.
        """
        config, target = self._engine.config, local_path(folder)
        if config.num_stages > 1 and jax.process_count() > 1:
            raise ValueError(
                "no process has all the stages; save from one, or with tensor_parallel"
            )
        distributed.on_first(lambda: saving.check_target(target, format))
        pattern = config.policy.pattern
        model, found = module_tree.without_lora(tensors.reshard(self.model, config.shards, False))
        saving.check_modules(model)
        saving.save(
            target,
            format,
            tensors.reader(model),
            self.config,
            checkpoint=self._engine.checkpoint,
            patterns=pattern if isinstance(pattern, PatternSet) else None,
            adapters=found,
            progress=config.progress,
        )
        distributed.from_all(None)  # No process goes on before the folder is there.

    def _requests(
        self, prompts: list[np.ndarray], params: _Params, pattern: _Pattern, *, is_chat: bool
    ) -> list[list[Request]]:
        each: Any = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(
                f"got {len(each)} params for {len(prompts)} prompts; give one, or one each"
            )
        policy = self._processor.policy(pattern)
        return [
            self._processor.to_generate(*job, policy, is_chat=is_chat)
            for job in zip(prompts, each, strict=True)
        ]

    def _results(self, samples: list[list[Request]]) -> list[Result]:
        errors = [next((x.error for x in requests if x.error), None) for requests in samples]
        results: Any = [
            None if error else self._processor.result(requests)
            for requests, error in zip(samples, errors, strict=True)
        ]
        if error := next(filter(None, errors), None):
            vars(error)["results"] = results
            raise error
        return results
