"""The proposers that run on the device: the model over a few of its keys, and its prediction head.

Both sample a draft with the noise of its position, so even at a temperature it is accepted wherever
they and the model nearly agree.
"""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lcattn.attn.api import check_at_first_use
from lcattn.attn.paged.draft_attention import CHOSEN_BLOCKS, LATEST_BLOCKS
from lcattn.engine.config import EngineConfig
from lcattn.engine.request import Request
from lcattn.engine.runner.model_runner import ModelRunner
from lcattn.engine.scheduler.batch import RunningRequest, Scheduled, ScheduledBatch, StateStep
from lcattn.engine.speculation.lookup import Lookup
from lcattn.engine.speculation.speculator import Proposer, Record, cache_read, weights_read
from lcattn.models.decoder import weight_bytes
from lcattn.pallas_kernels.attention.common.by_columns import FEATURES
from lcattn.pallas_kernels.plan import PROBE_BLOCK

_FIRST_CHANCE = 0.8
_TOKENS_PER_CHOICE = 32
_LONG_CONTEXT = 16384  # Below it, even asking whether the model's drafts would pay costs too much.
_LONG_ANSWER = 64
"""Drafting with the model compiles programs of its own, so "auto" spares a shorter answer that."""


def proposers(config: EngineConfig, runner: ModelRunner | None) -> list[Proposer]:
    name, found = config.speculation, list[Proposer]()
    if name in ("auto", "lookup"):
        found.append(Lookup())
    has_kernel = config.policy.config.latent is None and config.head_dim % FEATURES == 0
    is_everywhere = len(config.replicas) == 1 or jax.process_count() == 1
    may_pay = name == "auto" and config.backend.mma is not None and has_kernel and is_everywhere
    may_pay &= config.num_stages == 1
    if runner is not None and (may_pay or name in ("self", "mtp")):
        found.append((HeadDrafter if name == "mtp" else SelfDrafter)(runner))
    return found


@dataclasses.dataclass
class _History:
    record: Record = dataclasses.field(default_factory=Record)
    known: int = 0  # the request's tokens when it was last counted
    drafts: Sequence[int] = ()  # those that followed them


class _Drafter:
    """A step of drafting takes the one before's tokens on the device, as decode does."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._config = runner, runner.memory.config
        self._histories = weakref.WeakKeyDictionary[Request, _History]()

    def chance(self, request: Request) -> float:
        history = self._histories.setdefault(request, _History())
        if new := request.tokens[history.known :]:
            agree = [a == b for a, b in zip(new, history.drafts, strict=False)]
            history.record.add([*agree, False].index(False), not all(agree), len(new))
            history.known, history.drafts = len(request.tokens), ()
        return history.record.chance(_FIRST_CHANCE, 3)

    def propose(
        self, decodes: Sequence[Scheduled], counts: Sequence[int], spare_slots: Sequence[int]
    ) -> list[list[int]]:
        """One that has less room than the others gets no drafts."""
        depth, sampled = max(counts), list[jax.Array]()
        chosen = [x for x, count in zip(decodes, counts, strict=True) if count == depth]
        for n in range(depth):
            rows = [
                x.at(
                    x.start + n,
                    offset=row,
                    pending_row=row if n else -1,
                    drafts=_row(sampled[:-1], row),
                )
                for row, x in enumerate(chosen)
            ]
            sampled.append(self._step(rows, n, spare_slots))
        drafts = {x.running: list(_row(sampled, row)) for row, x in enumerate(chosen)}
        for running, own in drafts.items():
            self._histories[running.request].drafts = own
        return [drafts.get(x.running, []) for x in decodes]

    def _step(self, rows: list[Scheduled], depth: int, spare_slots: Sequence[int]) -> jax.Array:
        """The token after each row's."""
        raise NotImplementedError


class SelfDrafter(_Drafter):
    """Every few tokens, each layer chooses the blocks that the newest query attends the most."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self._blocks: Any = None
        self._chosen_at: dict[RunningRequest, int] = {}

    def chance(self, request: Request) -> float:
        is_short = len(request.tokens) < _LONG_ANSWER or request.length < _LONG_CONTEXT
        return 0 if is_short and self._config.speculation == "auto" else super().chance(request)

    def cost(self, requests: Sequence[Request]) -> tuple[float, float]:
        config, kept = self._config, (CHOSEN_BLOCKS + LATEST_BLOCKS) * PROBE_BLOCK
        chosen = sum(cache_read(config, [x], kept) for x in requests)
        choosing = sum(cache_read(config, [x]) for x in requests) / 2 / _TOKENS_PER_CHOICE
        # So short a step is bound by the host, which launches it.
        each = weights_read(config, len(requests)) + chosen + config.tuning.wait_bytes
        return config.tuning.wait_bytes + choosing, each + choosing

    def _step(self, rows: list[Scheduled], depth: int, spare_slots: Sequence[int]) -> jax.Array:
        config, chosen_at = self._config, self._chosen_at
        if not depth and (
            list(chosen_at) != [x.running for x in rows]
            or any(x.start - chosen_at[x.running] >= _TOKENS_PER_CHOICE for x in rows)
        ):
            dtype = config.policy.config.dtype
            check_at_first_use(
                "auto", config.backend, dtype, config.head_dim, has_query_blocks=True
            )
            self._blocks, self._chosen_at = None, {x.running: x.start for x in rows}
        rows = [
            x._replace(step=StateStep(spare if depth else x.running.slot, spare))
            for x, spare in zip(rows, spare_slots, strict=False)
        ]
        tokens, self._blocks = self._runner.draft(_batch_of(rows), self._blocks)
        return tokens


class HeadDrafter(_Drafter):
    """The head takes a token with the hidden state before it, and stands at that one's position."""

    def chance(self, request: Request) -> float:
        return super().chance(request) * self._runner.has_just_sampled(request)

    def cost(self, requests: Sequence[Request]) -> tuple[float, float]:
        config, model = self._config, self._config.shards.local
        assert config.head_shards is not None
        share = weights_read(config, len(requests)) / config.weight_bytes
        each = weight_bytes(config.head_shards) * share + 2 * model.vocab_size * model.hidden_size
        each += (
            cache_read(config, requests) / len(config.cache_specs) + config.tuning.wait_bytes / 4
        )
        return config.tuning.wait_bytes, each

    def _step(self, rows: list[Scheduled], depth: int, spare_slots: Sequence[int]) -> jax.Array:
        hidden = self._hidden if depth else None
        tokens, self._hidden = self._runner.draft_with_head(_batch_of(rows), hidden)
        return tokens

    _hidden: Any = None


def _batch_of(rows: list[Scheduled]) -> ScheduledBatch:
    pattern = rows[0].running.plan.decode_pattern
    return ScheduledBatch(
        num_running=len(rows), decodes=rows, sample_rows=rows, decode_pattern=pattern
    )


def _row(sampled: Sequence[jax.Array], row: int) -> tuple[int, ...]:
    return tuple(max(int(np.asarray(x)[row]), 0) for x in sampled)  # One may be BROKEN.
