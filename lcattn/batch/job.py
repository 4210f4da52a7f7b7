"""Runs a batch job: check every line, resume the output, load the model, and answer the rest."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lcattn.batch import items, lines, records
from lcattn.batch.index import Entry, Index
from lcattn.batch.output import Output
from lcattn.checkpoints.checkpoint import DEFAULT_MODEL
from lcattn.generation import hosts
from lcattn.generation.params import SamplingParams
from lcattn.generation.request import Request
from lcattn.generation.runner import Options, Runner

type _Path = str | os.PathLike[str]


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
        hosts.on_first(lambda: results.claim(source))
        job = _Job(Runner(model, Options(**options)), params or SamplingParams(), index, results)
        job.check(source, raw)
        job.resume()
        job.run()
    return dataclasses.replace(job.summary, seconds=time.perf_counter() - started)


class _Job:
    def __init__(
        self, runner: Runner, params: SamplingParams, index: Index, output: Output
    ) -> None:
        assert runner.checkpoint is not None
        self._runner, self._params, self._index, self._output = runner, params, index, output
        self._model, self._settings = runner.checkpoint.name, runner.describe()
        self._longest, self._style = 0, items.PLAIN
        self._other_model: Any = None
        self.summary = BatchSummary()

    def check(self, source: Path, raw: bool) -> None:
        encoder, digest = items.Encoder(self._runner.prompts, source.parent, raw), hashlib.sha256()
        entry = None
        for line in self._runner.bar(lines.read(source), desc="Checking", unit=" lines"):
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
        hosts.check_same("inputs or options", [self._settings, digest.hexdigest()])
        if self._other_model is not None:
            warnings.warn(
                f"lines ask for model {self._other_model!r:.80}, and {self._model} answers them",
                stacklevel=3,
            )

    def resume(self) -> None:
        index = self._index
        hosts.on_first(lambda: self._output.resume(index, self._settings))
        if jax.process_count() > 1:
            for name in hosts.from_all([entry.id for entry in index.entries("done")])[0]:
                index.mark_done(name)
        self.summary.resumed = index.count("done")
        for entry in index.entries("error"):
            self._fail(entry)

    def run(self) -> None:
        if not (total := self._index.count("waiting")):
            return
        runner, waiting, running = self._runner, self._index.waiting(), dict[Request, Entry]()
        # Sized for the lines that are done too, so that a rerun uses the same programs.
        runner.load(self._longest)
        group, started = runner.setup.max_running, time.perf_counter()
        with runner.bar(total=total, desc="Answering", unit="req", smoothing=0, miniters=0) as bar:
            while True:
                if len(running) <= group and (more := list(itertools.islice(waiting, group))):
                    new = {runner.request(x, SamplingParams(**e.sampling)): e for e, x in more}
                    runner.submit(list(new))
                    running |= new
                if not running:
                    return
                runner.engine.step()
                finished = [request for request in running if request.finish_reason]
                for request in finished:
                    self._finish(running.pop(request), request)
                bar.set_postfix_str(self._rates(running, started), refresh=False)
                bar.update(len(finished))

    def _prepare(self, entry: Entry, item: items.Item) -> np.ndarray:
        """Checks the item against the model and the memory, and settles its sampling."""
        runner, fields, seed = self._runner, item.sampling, self._params.seed
        if "seed" not in fields and (seed is not None or runner.setup.deterministic):
            # A seed for each line, so that a repeated prompt is sampled afresh.
            own = hashlib.sha256(json.dumps([seed or 0, entry.id]).encode()).digest()
            fields = fields | {"seed": int.from_bytes(own[:8])}
        request = runner.request(item.prompt, dataclasses.replace(self._params, **fields))
        if request.max_length > self._longest:
            runner.sizer.check_fits(request.max_length)
            self._longest = request.max_length
        entry.sampling = vars(request.sampling) | {"seed": fields.get("seed")}
        content = json.dumps([entry.style, entry.sampling], sort_keys=True).encode()
        entry.digest = hashlib.sha256(content + item.prompt.astype("<i4").tobytes()).hexdigest()[
            :16
        ]
        if item.model not in (None, self._model):
            self._other_model = item.model
        return item.prompt

    def _finish(self, entry: Entry, request: Request) -> None:
        if request.error is not None:
            self._fail(dataclasses.replace(entry, error=str(request.error)))
            return
        result, summary = self._runner.result(request), self.summary
        self._output.append(records.answer(entry, result, self._model, self._settings))
        summary.answered += 1
        summary.prompt_tokens += result.prompt_tokens
        summary.cached_tokens += result.cached_tokens
        summary.completion_tokens += len(result.token_ids)

    def _fail(self, entry: Entry) -> None:
        self._output.append(records.failure(entry, self._style))
        self.summary.failed += 1

    def _rates(self, running: dict[Request, Entry], started: float) -> str:
        read = self.summary.prompt_tokens + sum(min(r.position, len(r.prompt)) for r in running)
        written = self.summary.completion_tokens + sum(len(r.tokens) for r in running)
        seconds = time.perf_counter() - started
        return f"{read / seconds:,.0f} tok/s in, {written / seconds:,.0f} out"
