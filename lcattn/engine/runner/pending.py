"""The results of a step that the device may still be running."""

import contextlib
import weakref
from typing import Any

import jax
import numpy as np

from lcattn.distributed import to_host
from lcattn.engine.request import Logprobs, Scores
from lcattn.engine.runner.programs import Sampled
from lcattn.engine.runner.step_inputs import rows_of
from lcattn.engine.scheduler.batch import ScheduledBatch, StepOutput


class PendingOutput:
    def __init__(
        self,
        batch: ScheduledBatch,
        sampled: Sampled | None,
        scores: Scores | None,
        counts: jax.Array | None,
    ) -> None:
        self.batch, self._sampled, self._scores, self._counts = batch, sampled, scores, counts
        jax.copy_to_host_async((sampled, scores))
        # The step after a stop token is never read, and XLA aborts if Python exits while it runs.
        self._finalizer = weakref.finalize(self, _finish, counts, (sampled, scores))

    def wait(self) -> StepOutput:
        scores = Scores.zeros(0)
        if self._scores is not None:
            scores = Scores(*map(np.asarray, self._scores))
        tokens = [] if self._sampled is None else np.asarray(self._sampled.tokens).tolist()
        output = StepOutput(tokens, self._logprobs(), self._counts_by_chunk(), scores)
        self._finalizer.detach()
        return output

    def _logprobs(self) -> dict[int, Logprobs]:
        if self._sampled is None or not self._sampled.logprobs:
            return {}
        own, top, top_ids = map(np.asarray, self._sampled.logprobs)
        found = {}
        for row, running in enumerate(self.batch.samplers):
            sampling = None if running is None else running.request.sampling
            if sampling is not None and (count := sampling.logprobs) is not None:
                likeliest = zip(
                    top_ids[row, :count].tolist(), top[row, :count].tolist(), strict=True
                )
                found[row] = (float(own[row]), dict(likeliest))
        return found

    def _counts_by_chunk(self) -> list[np.ndarray]:
        shape = self.batch.prefill_shape
        if shape is None or self._counts is None:
            return []
        by_row = to_host(self._counts).astype(np.float64).sum(0)
        ends = np.cumsum([len(rows_of(chunk, shape)) for chunk in self.batch.chunks])
        return [rows.sum(0) for rows in np.split(by_row, ends)[:-1]]


def to_json(output: StepOutput) -> dict[str, Any]:
    """For the processes that did not run the step."""
    return {
        "tokens": output.tokens,
        "logprobs": [(row, own, list(top.items())) for row, (own, top) in output.logprobs.items()],
        "counts": [counts.tolist() for counts in output.counts],
        "scores": [(x.tolist(), x.dtype.name, x.shape) for x in output.scores],
    }


def from_json(content: dict[str, Any]) -> StepOutput:
    return StepOutput(
        tokens=content["tokens"],
        logprobs={row: (own, dict(top)) for row, own, top in content["logprobs"]},
        counts=list(map(np.array, content["counts"])),
        scores=Scores(*(np.array(x, kind).reshape(shape) for x, kind, shape in content["scores"])),
    )


def _finish(counts: jax.Array | None, copied: Any) -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # No caller is left to tell.
        jax.block_until_ready(counts)
        jax.device_get(copied)
