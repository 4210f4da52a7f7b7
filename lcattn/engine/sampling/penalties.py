"""Penalties and logit biases. Their tables stay on the device, with a row for each slot."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lcattn.engine.frontend.params import Sampling
from lcattn.engine.request import Request
from lcattn.engine.scheduler.batch import Scheduled
from lcattn.engine.speculation.speculator import MAX_DRAFTS
from lcattn.shapes import UNBOUNDED

_UNSEEN = -1


class PenaltyTables(NamedTuple):
    counts: Any  # [slots, vocab]: times in the answer; 0 for a token in the prompt alone
    bias: Any  # [slots, vocab]

    @classmethod
    def row_for(cls, request: Request, vocab_size: int) -> "PenaltyTables":
        assert request.sampling is not None
        counts, bias = np.full(vocab_size, _UNSEEN, np.int32), np.zeros(vocab_size, np.float32)
        counts[request.prompt] = 0
        tokens, times = np.unique(np.array(request.tokens, np.int32), return_counts=True)
        counts[tokens] = times
        for token, amount in request.sampling.logit_bias.items():
            bias[token] = amount
        return cls(counts[None], bias[None])


class PenaltyMetadata(NamedTuple):
    """An entry for each row of a batch."""

    slot: Any  # past the tables for a row with no penalty
    repetition: Any
    presence: Any
    frequency: Any
    drafts: Any  # [rows, MAX_DRAFTS]: what it follows beyond the table, newest first

    @classmethod
    def stack(cls, rows: Sequence[Sampling], scheduled: Sequence[Scheduled]) -> "PenaltyMetadata":
        slots = np.full(len(rows), UNBOUNDED, np.int32)
        drafts = np.full((len(rows), MAX_DRAFTS), UNBOUNDED, np.int32)
        for row, x in enumerate(scheduled):
            if x.samples and rows[row].penalizes:
                slots[row], drafts[row, : len(x.drafts)] = x.running.slot, x.drafts[::-1]
        return cls(
            slot=slots,
            drafts=drafts,
            repetition=np.array([row.repetition_penalty for row in rows], np.float32),
            presence=np.array([row.presence_penalty for row in rows], np.float32),
            frequency=np.array([row.frequency_penalty for row in rows], np.float32),
        )


def penalize(logits: jax.Array, tables: PenaltyTables, metadata: PenaltyMetadata) -> jax.Array:
    """The bias comes first. Repetition covers the prompt too, and the others the answer alone."""
    counts = tables.counts.at[metadata.slot].get(mode="fill", fill_value=_UNSEEN)
    counts = _counted(counts, jnp.arange(len(counts))[:, None], metadata.drafts)
    logits += tables.bias.at[metadata.slot].get(mode="fill", fill_value=0)
    repetition = metadata.repetition[:, None]
    repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(counts == _UNSEEN, logits, repeated)
    penalty = metadata.presence[:, None] + metadata.frequency[:, None] * counts
    limit = jnp.finfo(jnp.float32).max / 2  # Extreme settings must not overflow to NaN.
    return jnp.clip(jnp.where(counts > 0, logits - penalty, logits), -limit, limit)


def count(tables: PenaltyTables, metadata: PenaltyMetadata, tokens: jax.Array) -> PenaltyTables:
    """Adds the sampled token of each row, unless it follows a draft that was not drawn."""
    drawn = tokens[jnp.arange(len(tokens))[:, None] - jnp.arange(1, MAX_DRAFTS + 1)]
    is_kept = ((metadata.drafts == drawn) | (metadata.drafts == UNBOUNDED)).all(1)
    slots = jnp.where(is_kept, metadata.slot, UNBOUNDED)
    return tables._replace(counts=_counted(tables.counts, slots, tokens))


def _counted(counts: jax.Array, rows: jax.Array, tokens: jax.Array) -> jax.Array:
    return counts.at[rows, tokens].max(0, mode="drop").at[rows, tokens].add(1, mode="drop")
