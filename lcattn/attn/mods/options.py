"""Checks and holds what a user changes in the scores, and applies the sink logits."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from lcattn.attn.mods.tracing import Traced
from lcattn.checks import real_number
from lcattn.pallas_kernels.plan import State
from lcattn.pallas_kernels.scores import Scoring
from lcattn.shapes import static

type ScoreMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]
type MaskMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    score_mod: Traced | None = None
    mask_mod: Traced | None = None
    sink_logits: jax.Array | None = None  # [H]
    soft_cap: float | None = static(default=None)
    counts_rows: bool = static(default=False)  # whether a query's index is its row, not its token's

    @classmethod
    def checked(
        cls,
        num_heads: int,
        soft_cap: float | None = None,
        score_mod: ScoreMod | None = None,
        mask_mod: MaskMod | None = None,
        sink_logits: ArrayLike | None = None,
    ) -> "ScoreOptions":
        sinks = None if sink_logits is None else jnp.asarray(sink_logits, jnp.float32)
        if sinks is not None and sinks.shape != (num_heads,):
            raise ValueError(
                f"sink_logits has shape {list(sinks.shape)}; give one for each of the "
                f"{num_heads} query heads"
            )
        modified = None if score_mod is None else _traced("score_mod", score_mod)
        return cls(
            score_mod=None if modified is None or modified.changes_nothing else modified,
            mask_mod=None if mask_mod is None else _traced("mask_mod", mask_mod),
            sink_logits=sinks,
            soft_cap=None if soft_cap is None else real_number("soft_cap", soft_cap),
        )

    @property
    def mods(self) -> list[Traced]:
        return [x for x in (self.score_mod, self.mask_mod) if x is not None]

    @property
    def changes_scores(self) -> bool:
        return bool(self.mods) or self.sink_logits is not None or self.soft_cap is not None

    def scoring(self, scale: float) -> Scoring:
        """That of the estimators, which see no mod."""
        return Scoring(scale, self.soft_cap)

    def with_sinks(self, state: State, heads: jax.Array | None = None) -> State:
        """For a state over all keys, of `heads` or else all of them. A row with no key stays
        empty."""
        if self.sink_logits is None:
            return state
        (out, lse), sinks = state, self.sink_logits if heads is None else self.sink_logits[heads]
        finite = jnp.where(jnp.isinf(lse), 0, lse)
        out = (out * jax.nn.sigmoid(finite - sinks)[..., None]).astype(out.dtype)
        return out, jnp.where(jnp.isinf(lse), lse, jnp.logaddexp(finite, sinks))


def _traced(name: str, function: Callable[..., Any]) -> Traced:
    is_mask = name == "mask_mod"
    usage = f"{name}({'' if is_mask else 'score, '}batch, head, query, key)"

    def checked(score: jax.Array, *indices: jax.Array) -> jax.Array:
        result = jnp.asarray(function(*indices) if is_mask else function(score, *indices))
        if result.shape or (result.dtype == bool) != is_mask:
            raise ValueError(
                f"{usage} gave {result.dtype} {list(result.shape)} for single numbers; return one "
                + ("bool" if is_mask else "score")
            )
        return result if is_mask else result.astype(jnp.float32)

    try:
        return Traced.of(checked, is_mask=is_mask)
    except TypeError as error:  # JAX's errors about tracers are among these.
        raise ValueError(
            f"{usage} could not be traced; write it with jax.numpy, JAX arrays, jnp.where, "
            f"& and |. It raised: {str(error).splitlines()[0]}"
        ) from error
