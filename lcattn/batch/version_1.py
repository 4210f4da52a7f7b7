"""Recognises the answers of format version 1, by repeating their hashes.

Those are of prompts with tool calls as they came, under the checkpoint's own temperature. With no
`started`, they also parse special tokens everywhere and have the day's date, and they know a model
by a sample of its bytes.
"""

import contextlib
import dataclasses
import datetime
import functools
import hashlib
import types
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lcattn.attn.patterns import Adaptive, ModelPattern, Pattern, load_patterns
from lcattn.attn.patterns.custom import own_class
from lcattn.batch.items import Encoder
from lcattn.checkpoints import checkpoint as names
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.checkpoints.text.chat_template import ChatOptions, Conversation, join_parts
from lcattn.checkpoints.text.tokenizer import Tokenizer
from lcattn.engine.frontend.params import Sampling, SamplingParams
from lcattn.engine.frontend.processor import Processor
from lcattn.engine.frontend.prompts import Prompts
from lcattn.protocol.encoder import Item
from lcattn.protocol.requests import ChatRequest, Object, with_system_role

_FILES = (
    *(names.CONFIG, names.GENERATION_CONFIG, names.PATTERNS),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)
_SAMPLES, _SAMPLE_BYTES = 256, 4096
_MAX_DAYS = 90  # from a job's start to the last change of its output


class Version1:
    def __init__(
        self, checkpoint: Checkpoint, pattern: ModelPattern, encoder: Encoder, modified: float
    ) -> None:
        """`modified` is when the output last changed."""
        self._checkpoint, self._pattern, self._today = checkpoint, pattern, encoder
        chat = dataclasses.replace(encoder.chat, rewrites_calls=False)
        self._with_started = dataclasses.replace(encoder, chat=chat)
        last = datetime.datetime.fromtimestamp(modified)
        count = _MAX_DAYS if encoder.prompts.template_reads("strftime_now") else 0
        self._days = [last - datetime.timedelta(days=n) for n in [*range(count), -1]]
        self._is_this_model = functools.cache(self._compare_models)

    @functools.cached_property
    def defaults(self) -> Sampling:
        """They read no sampling field from config.json."""
        has_file = (self._checkpoint.folder / names.GENERATION_CONFIG).exists()
        return Sampling.from_generation_config(
            self._checkpoint.generation_config if has_file else {}
        )

    def item(self, fields: dict[str, Any], style: str) -> Item:
        """For a line that is refused today."""
        with contextlib.suppress(ValueError):
            return self._with_started.encode(fields, style)
        return self.encoder.encode(fields, style)

    def readings(
        self, fields: dict[str, Any], style: str, processor: Processor, params: SamplingParams
    ) -> Iterator[tuple[np.ndarray, Sampling, str | None]]:
        """The tokens, defaults and grammar that they may have made of a line."""
        with contextlib.suppress(ValueError):
            item = self._with_started.encode(fields, style)
            grammar = item.grammar(processor, params)
            strict = grammar and grammar.replace(', "lenient": true', "")  # Every tool was.
            yield item.prompt, processor.defaults, strict
        for day in list(self._days):
            self._days.remove(day)
            self._days.insert(0, day)  # If the caller stops here, the next line starts here.
            self._prompts.now = day
            try:
                yield self.encoder.encode(fields, style).prompt, self.defaults, None
            except ValueError:
                return

    def as_today(self, then: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
        """The settings `then`, with today's name for each that has not changed."""
        then = dict(then)
        if self._is_this_model(str(then.get("model")), now["model"]):
            then["model"] = now["model"]
        if renamed := self._pattern_names:
            then["pattern"] = str(then.get("pattern")).replace(*renamed)
        return then

    def with_todays_pattern(self, then: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
        """They were begun when `Adaptive`'s default was 0.95, and may go on under today's."""
        name = str(then.get("pattern")).replace("(recall=0.95,", f"(recall={Adaptive.recall},")
        if renamed := self._own_pattern_names:
            name = name.replace(*renamed)
        return then | {"pattern": name} if name == now["pattern"] else then

    @functools.cached_property
    def _prompts(self) -> "_Prompts":
        checkpoint = self._checkpoint
        tokenizer = checkpoint.tokenizer and Tokenizer(checkpoint.tokenizer_folder, False)
        return _Prompts(tokenizer, checkpoint.config.vocab_size)

    @functools.cached_property
    def encoder(self) -> Encoder:
        own = self._today
        chat = dataclasses.replace(own.chat, allow_special_tokens=True)
        return _Encoder(
            prompts=self._prompts, folder=own.folder, raw=own.raw, chat=chat, keep=own.keep
        )

    @functools.cached_property
    def _pattern_names(self) -> tuple[str, str] | None:
        """They ran the budgets of a checkpoint's pattern file as written."""
        path = self._checkpoint.folder / names.PATTERNS
        if not path.exists() or self._checkpoint.patterns is None:
            return None
        return load_patterns(path).fingerprint(), self._checkpoint.patterns.fingerprint()

    @functools.cached_property
    def _own_pattern_names(self) -> tuple[str, str] | None:
        """They knew a user's pattern by less than today's checksum covers."""
        if not (isinstance(self._pattern, Pattern) and self._pattern.definition):
            return None
        return _own_fingerprint(self._pattern), self._pattern.fingerprint()

    def _compare_models(self, then: str, now: str) -> bool:
        checkpoint = self._checkpoint
        if _fingerprint(checkpoint, checkpoint.folder) == then:
            return True
        if not checkpoint.source.on_hub:
            return False
        # They knew a hub model by its commit, and the hub's cache keeps the folder of each.
        for folder in checkpoint.folder.parent.iterdir():
            if _fingerprint(checkpoint, folder) == then:
                return Checkpoint.open(checkpoint.name, folder.name).fingerprint(False) == now
        return False


class _Prompts(Prompts):
    now: datetime.datetime | None = None

    def chat(self, messages: Conversation, options: ChatOptions) -> np.ndarray:
        tokenizer = self.tokenizer("a conversation")
        if options.tools or options.chat_template_kwargs or tokenizer.chat_template is None:
            raise ValueError("they took no tools, template arguments or named templates")
        turns = [join_parts(dict(message)) for message in messages]
        text = tokenizer.templates.fill(tokenizer.chat_template, {"messages": turns}, self.now)
        return self.plain(tokenizer.encode(text, add_special_tokens=False))


class _Encoder(Encoder):
    allows_empty_files = True

    def conversation_of(self, body: ChatRequest) -> list[Object]:
        return list(map(with_system_role, body.messages))


def _own_fingerprint(pattern: Pattern) -> str:
    fields = own_class.attributes(pattern) | {"dense_end": pattern.dense_end}
    parts = [_code(type(pattern).keys.__code__), repr(jax.tree.structure(fields)).encode()]
    for x in jax.tree.leaves(fields):
        is_array = isinstance(x, jax.Array | np.ndarray) and isinstance(x.dtype, np.dtype)
        parts.append(np.asarray(x).tobytes() if is_array else repr(x).encode())
    return f"{type(pattern).__name__}({zlib.crc32(b'|'.join(parts)):08x})"


def _code(code: types.CodeType) -> bytes:
    constants = (
        _code(x) if isinstance(x, types.CodeType) else repr(x).encode() for x in code.co_consts
    )
    return b"|".join([code.co_code, repr(code.co_names).encode(), *constants])


def _fingerprint(checkpoint: Checkpoint, folder: Path) -> str:
    paths = (folder / name for name in _FILES)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.exists()))
    if checkpoint.manifest is not None:
        digest.update(repr(sorted(checkpoint.manifest.checksums.items())).encode())
    elif checkpoint.source.on_hub:
        digest.update(folder.name.encode())
    else:
        for path in sorted(folder.glob("*.safetensors")):
            with path.open("rb") as file:
                for n in range(_SAMPLES):
                    file.seek(path.stat().st_size * n // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
