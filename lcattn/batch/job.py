"""Runs a batch job: check every line, resume the output, load the model, and answer the rest."""

import contextlib
import dataclasses
import hashlib
import json
import os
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
from lcattn.checkpoints.checkpoint import DEFAULT_MODEL
from lcattn.engine.config import EngineArgs
from lcattn.engine.engine import Engine
from lcattn.engine.params import Sampling, SamplingParams
from lcattn.engine.request import Request
from lcattn.progress import progress_bar

type _Path = str | os.PathLike[str]

_ALWAYS_HASHED = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "repetition_penalty",
    "seed",
    "stop",
)


@dataclasses.dataclass(kw_only=True)
class BatchSummary:
    """What a run did. `resumed` counts the answers that it found in the output."""

    answered: int = 0
    resumed: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        return (
            f"{self.answered:,} answered, {self.resumed:,} already done, {self.failed:,} failed; "
            f"{self.prompt_tokens:,} tokens in ({self.cached_tokens:,} cached), "
            f"{self.completion_tokens:,} out, {self.seconds:,.1f} s"
        )


def run_batch(
    input: _Path,
    output: _Path,
    model: _Path = DEFAULT_MODEL,
    params: SamplingParams | None = None,
    *,
    raw: bool = False,
    **options: Any,
) -> BatchSummary:
    """Answers the requests in `input`, appending to `output`. Running it again resumes.

    `params` gives the sampling fields that a line leaves out. `raw` continues a `prompt` with no
    chat template. `options` are the keyword arguments of `LLM`.
    """
    if not isinstance(model, str | os.PathLike):
        raise ValueError(
            f"model is a {type(model).__name__}, but a job must know it again when it resumes; "
            "give a folder or a hub id"
        )
    if not isinstance(params, SamplingParams | None):
        raise ValueError(f"params={params!r} must be a lcattn.SamplingParams")
    started, source = time.perf_counter(), Path(input).expanduser()
    with (
        contextlib.closing(Output(Path(output).expanduser())) as results,
        contextlib.closing(Index()) as index,
    ):
        distributed.on_first(lambda: results.claim(source))
        job = _Job(Engine(model, EngineArgs(**options)), params or SamplingParams(), index, results)
        job.check(source, raw)
        job.resume()
        job.run()
    return dataclasses.replace(job.summary, seconds=time.perf_counter() - started)


class _Job:
    def __init__(
        self, engine: Engine, params: SamplingParams, index: Index, output: Output
    ) -> None:
        assert engine.checkpoint is not None
        self._engine, self._params, self._index, self._output = engine, params, index, output
        self._model, self._settings = engine.checkpoint.name, engine.processor.describe()
        self._longest, self._style = 0, items.PLAIN
        self._other_model: Any = None
        self._running: dict[Request, tuple[Entry, list[Request]]] = {}
        self.summary = BatchSummary()

    def check(self, source: Path, raw: bool) -> None:
        encoder, digest = (
            items.Encoder(self._engine.processor.prompts, source.parent, raw),
            hashlib.sha256(),
        )
        entry = None
        for line in progress_bar(
            self._engine.config.progress, lines.read(source), desc="Checking", unit=" lines"
        ):
            entry, prompt = Entry(line=line.number), None
            try:
                entry.style = items.style_of(fields := line.parse())
                self._style = self._style if entry.style == items.PLAIN else entry.style
                entry.id = items.id_of(fields, entry.style, line.default_id)
                prompt = self._prepare(entry, encoder.encode(fields, entry.style))
            except (ValueError, OSError) as error:
                entry.error = str(error)
            self._index.add(entry, prompt)
            digest.update(repr((entry.id, entry.digest)).encode())
        if entry is None:
            raise ValueError(f'{source} has no requests; write lines like {{"prompt": "Hi"}}')
        distributed.check_same("inputs or options", [self._settings, digest.hexdigest()])
        if self._other_model is not None:
            warnings.warn(
                f"lines ask for model {self._other_model!r:.80}, and {self._model} answers them",
                stacklevel=3,
            )

    def resume(self) -> None:
        index = self._index
        distributed.on_first(lambda: self._output.resume(index, self._settings))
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

    def _start_lines(self) -> Iterator[list[Request]]:
        for entry, prompt in self._index.waiting():
            samples = self._engine.processor.to_generate(prompt, SamplingParams(**entry.sampling))
            self._running |= dict.fromkeys(samples, (entry, samples))
            yield samples

    def _prepare(self, entry: Entry, item: items.Item) -> np.ndarray:
        """Checks the item against the model and the memory, and settles its sampling."""
        engine, fields, seed = self._engine, item.sampling, self._params.seed
        if "seed" not in fields and (seed is not None or engine.config.deterministic):
            # A seed for each line, so that a repeated prompt is sampled afresh.
            own = hashlib.sha256(json.dumps([seed or 0, entry.id]).encode()).digest()
            fields = fields | {"seed": int.from_bytes(own[:8])}
        params = dataclasses.replace(self._params, **fields)
        sampling = engine.processor.sampling(item.prompt, params, engine.config.policy)
        if (length := len(item.prompt) + sampling.max_tokens) > self._longest:
            engine.planner.check_fits(length)
            self._longest = length
        entry.sampling = dataclasses.asdict(sampling) | {"seed": fields.get("seed")}
        entry.digest = _digest(entry, item.prompt, engine.processor.defaults)
        if item.model not in (None, self._model):
            self._other_model = item.model
        return item.prompt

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
        self._output.append(records.answer(entry, result, self._model, self._settings, token_bytes))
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


def _digest(entry: Entry, prompt: np.ndarray, defaults: Sampling) -> str:
    """A hash of what a line asks for.

    Fields that the first release lacked count only where they are set, so its outputs resume.
    """
    fields = {
        name: value
        for name, value in entry.sampling.items()
        if name in _ALWAYS_HASHED or value != getattr(defaults, name)
    }
    if entry.style == items.COMPLETION and fields.get("logprobs") == 0:
        del fields["logprobs"]  # That release accepted this too.
    content = json.dumps([entry.style, fields], sort_keys=True).encode()
    return hashlib.sha256(content + prompt.astype("<i4").tobytes()).hexdigest()[:16]
