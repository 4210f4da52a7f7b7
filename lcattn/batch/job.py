"""Runs a batch job: check every line, resume the output, load the model, and answer the rest."""

import contextlib
import dataclasses
import datetime
import functools
import hashlib
import json
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lcattn import distributed
from lcattn.batch import items, lines, records
from lcattn.batch.index import Entry, Index
from lcattn.batch.output import Output
from lcattn.batch.records import digest
from lcattn.batch.summary import BatchSummary
from lcattn.batch.version_1 import Version1
from lcattn.checkpoints.text.chat_template import ChatOptions
from lcattn.engine.engine import Engine
from lcattn.engine.frontend.params import SamplingParams
from lcattn.engine.request import Request
from lcattn.progress import progress_bar
from lcattn.protocol.answers import Reading
from lcattn.protocol.encoder import Item, Parsers


class Job:
    def __init__(
        self, engine: Engine, params: SamplingParams, parsers: Parsers, index: Index, output: Output
    ) -> None:
        assert engine.checkpoint is not None
        self._engine, self._params, self._index, self._output = engine, params, index, output
        self._checkpoint, self._model = engine.checkpoint, engine.checkpoint.name
        self._parsers, self._longest, self._style = parsers, 0, items.PLAIN
        self._other_model: Any = None
        self._running: dict[Request, tuple[Entry, list[Request]]] = {}
        self.summary = BatchSummary()

    def check(self, source: Path, raw: bool, chat: ChatOptions, keep: list[str]) -> None:
        # Templates see the time of the job's first run, so that a prompt stays what it was.
        self._started, modified, self._old_digests = distributed.on_first(self._read_output)
        encoder = items.Encoder(
            prompts=self._engine.processor.prompts,
            folder=source.parent,
            raw=raw,
            chat=dataclasses.replace(chat, now=datetime.datetime.fromisoformat(self._started)),
            keep=keep,
            parsers=self._parsers,
        )
        pattern = self._engine.config.policy.pattern
        self._version_1 = Version1(self._checkpoint, pattern, encoder, modified)
        entry, whole = None, hashlib.sha256()
        for line in progress_bar(
            self._engine.config.progress, lines.read(source), desc="Checking", unit=" lines"
        ):
            entry, prompt = Entry(line=line.number), None
            try:
                entry.style = items.style_of(fields := line.parse(), keep)
                entry.kept = {name: fields[name] for name in ("metadata", *keep) if name in fields}
                self._style = self._style if entry.style == items.PLAIN else entry.style
                entry.id = items.id_of(fields, entry.style, line.default_id)
                prompt = self._prepare(entry, fields, self._encode(encoder, entry, fields))
            except (ValueError, OSError) as error:
                entry.error = str(error)
            self._index.add(entry, prompt)
            whole.update(repr((entry.id, entry.digest)).encode())
        if entry is None:
            raise ValueError(f'{source} has no requests; write lines like {{"prompt": "Hi"}}')
        if jax.process_count() > 1:
            distributed.check_same("inputs or options", [self._settings, whole.hexdigest()])
        if self._other_model is not None:
            warnings.warn(
                f"lines ask for model {self._other_model!r:.80}, and {self._model} answers them",
                stacklevel=3,
            )

    def resume(self) -> None:
        index = self._index
        distributed.on_first(lambda: self._output.resume(index, self._changed_setting))
        if jax.process_count() > 1:
            for name in distributed.from_all([entry.id for entry in index.entries("done")])[0]:
                index.mark_done(name)
        self.summary.resumed = index.count("done")
        for entry in index.entries("error"):
            self._fail(entry)

    def run(self) -> None:
        if not (total := self._index.count("waiting")):
            return
        engine = self._engine
        self._job = {"settings": self._settings, "started": self._started}
        # Sized for the lines that are done too, so that a rerun uses the same programs.
        engine.load(self._longest)
        started = time.perf_counter()
        options: dict[str, Any] = {
            "desc": "Answering",
            "unit": "req",
            "smoothing": 0,
            "miniters": 0,
        }
        with (
            progress_bar(engine.config.progress, total=total, **options) as bar,
            contextlib.closing(engine.run(self._start_lines())) as steps,
        ):
            for ended in steps:
                finished = sum(map(self._finish, ended))
                bar.set_postfix_str(self._rates(started), refresh=False)
                bar.update(finished)

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        """It reads all of the weights, so a job whose lines all fail never asks."""
        return self._engine.processor.describe() | {"reasoning_parser": self._parsers.reasoning}

    def _read_output(self) -> tuple[str, float, dict[str, Any]]:
        """When the job started and last wrote, and the hash of each answer of version 1."""
        started, old = None, dict[str, Any]()
        for record in self._output.answers():
            started = started or record["lcattn"].get("started")
            if record["lcattn"]["version"] == 1:
                old[json.dumps(records.id_of(record))] = record["lcattn"].get("request")
        now = datetime.datetime.now().isoformat(timespec="seconds")
        return started or now, self._output.modified(), old

    def _changed_setting(self, own: dict[str, Any]) -> str | None:
        then = own.get("settings") or {}
        if "started" not in own:
            then = self._version_1.as_today(then, self._settings)
        if own["version"] == 1:
            then = self._version_1.with_todays_pattern(then, self._settings)
        for key, now in self._settings.items():
            if then.get(key) != now:
                cause = "; its config or a tensor differs" if key == "model" else ""
                return f"{key} was {then.get(key)}, and now it is {now}{cause}"
        return None

    def _start_lines(self) -> Iterator[list[Request]]:
        for entry, prompt in self._index.waiting():
            params = SamplingParams(**entry.sampling)
            samples = self._engine.processor.to_generate(
                prompt,
                params,
                is_chat=entry.is_chat,
                grammar=entry.grammar,
                shown=Reading(**entry.reading).markers,
            )
            self._running |= dict.fromkeys(samples, (entry, samples))
            yield samples

    def _encode(self, encoder: items.Encoder, entry: Entry, line: dict[str, Any]) -> Item:
        assert entry.style is not None
        try:
            return encoder.encode(line, entry.style)
        except ValueError:
            if json.dumps(entry.id) not in self._old_digests:
                raise
            return self._version_1.item(line, entry.style)  # Its answer stands.

    def _prepare(self, entry: Entry, line: dict[str, Any], item: Item) -> np.ndarray:
        """Checks the item against the model and the memory, and settles its sampling."""
        engine, fields, seed = self._engine, item.sampling, self._params.seed
        if "seed" not in fields and (seed is not None or engine.config.deterministic):
            # A seed for each line, so that a repeated prompt is sampled afresh.
            own = hashlib.sha256(json.dumps([seed or 0, entry.id]).encode()).digest()
            fields = fields | {"seed": int.from_bytes(own[:8])}
        if fields.keys() & (rules := ("json_schema", "regex", "choice")):  # Any replaces the job's.
            fields = dict.fromkeys(rules) | fields
        params = given = dataclasses.replace(self._params, **fields)
        if entry.style != items.PLAIN and params.temperature is None:
            params = dataclasses.replace(params, temperature=engine.processor.openai_temperature)
        sampling = engine.processor.sampling(item.prompt, params, engine.config.policy)
        if (length := len(item.prompt) + sampling.max_tokens) > self._longest:
            engine.planner.check_fits(length)
            self._longest = length
        entry.grammar = item.grammar(engine.processor, params)
        engine.processor.grammar(sampling, entry.grammar)
        entry.sampling = dataclasses.asdict(sampling) | {"seed": fields.get("seed")}
        asked = entry.sampling | {"grammar": entry.grammar}
        entry.digest = digest(entry.style, asked, item.prompt, engine.processor.defaults)
        entry.is_chat, entry.reading = item.is_chat, dataclasses.asdict(item.reading)
        stored = self._old_digests.get(json.dumps(entry.id), entry.digest)
        if stored != entry.digest and stored in self._version_1_digests(entry, line, given):
            entry.digest = stored
        if item.model not in (None, self._model):
            self._other_model = item.model
        return item.prompt

    def _version_1_digests(
        self, entry: Entry, line: dict[str, Any], params: SamplingParams
    ) -> Iterator[str]:
        engine = self._engine
        for prompt, defaults, grammar in self._version_1.readings(
            line, str(entry.style), engine.processor, params
        ):
            room = engine.processor.room(prompt, engine.config.policy)
            sampling = dataclasses.asdict(defaults.for_request(params, room, 0))
            asked = sampling | {"seed": entry.sampling["seed"], "grammar": grammar}
            yield digest(entry.style, asked, prompt, defaults)

    def _finish(self, request: Request) -> bool:
        """Writes the result of the request's line, if this is the last of its samples to end."""
        entry, samples = self._running.pop(request)
        if any(sample in self._running for sample in samples):
            return False
        if error := next((sample.error for sample in samples if sample.error), None):
            self._fail(dataclasses.replace(entry, error=str(error)))
            return True
        processor, summary = self._engine.processor, self.summary
        result, token_bytes = processor.result(samples), processor.prompts.token_bytes
        self._output.append(records.answer(entry, result, self._model, self._job, token_bytes))
        summary.answered += 1
        summary.prompt_tokens += result.prompt_tokens
        summary.cached_tokens += result.cached_tokens
        summary.completion_tokens += sum(len(sample.tokens) for sample in samples)
        return True

    def _fail(self, entry: Entry) -> None:
        self._output.append(records.failure(entry, self._style))
        self.summary.failed += 1

    def _rates(self, started: float) -> str:
        read, written = self.summary.prompt_tokens, self.summary.completion_tokens
        for request, (_, samples) in self._running.items():
            written += len(request.tokens)
            if request is samples[0]:
                read += min(request.progress, len(request.prompt))
        seconds = time.perf_counter() - started
        return f"{read / seconds:,.0f} tok/s in, {written / seconds:,.0f} out"
