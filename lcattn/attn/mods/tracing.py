"""Traces a user's function once, and splits it into tables and the formula that joins them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from lcattn.pallas_kernels.mods import Formula, Mod
from lcattn.shapes import static

_INDICES = ("batch", "head", "query", "key")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Traced:
    """The function, as a pytree of the arrays that it reads."""

    closed_over: tuple[jax.Array, ...]
    dense: tuple[jax.Array, ...]  # each broadcasts to [B, H, T, S]
    to_tables: Formula = static()  # of the four indices, and `closed_over`
    formula: Formula = static()
    with_slope: Formula | None = static()
    axes: tuple[frozenset[str], ...] = static()  # the indices that each table depends on
    query_table: int | None = static()  # the one that is the query's index itself

    @classmethod
    def of(
        cls, function: Callable[..., Any], dense: Sequence[jax.Array] = (), *, is_mask: bool
    ) -> "Traced":
        """For `function(score, batch, head, query, key, *an entry of each dense array)`."""

        def with_slope(score: jax.Array, *others: jax.Array) -> Any:
            one = jnp.ones_like(score)
            value, slope = jax.jvp(lambda x: function(x, *others), (score,), (one,))
            return [value] if slope is one else [value, slope]

        dtypes = [jnp.float32, *[jnp.int32] * 4, *(x.dtype for x in dense)]
        # With no jit, what it calls is traced into it. With no mesh, it also runs in a shard_map.
        with jax.disable_jit(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            closed = jax.make_jaxpr(function if is_mask else with_slope)(
                *(jax.ShapeDtypeStruct((), x) for x in dtypes)
            )
        jaxpr = closed.jaxpr
        score, indices, entries = jaxpr.invars[0], jaxpr.invars[1:5], jaxpr.invars[5:]
        needs: dict[Any, frozenset[str]] = dict.fromkeys([score, *entries], frozenset(_INDICES))
        needs |= {var: frozenset([name]) for var, name in zip(indices, _INDICES, strict=True)}

        def needed_by(atoms: Iterable[Any]) -> frozenset[str]:
            return frozenset().union(*(needs.get(x, ()) for x in _variables(atoms)))

        def is_joint(atoms: Iterable[Any]) -> bool:
            return {"query", "key"} <= needed_by(atoms)

        for eqn in jaxpr.eqns:
            needs |= dict.fromkeys(eqn.outvars, needed_by(eqn.invars))
        joint = [eqn for eqn in jaxpr.eqns if is_joint(eqn.invars)]
        read = _variables([*(x for eqn in joint for x in eqn.invars), *jaxpr.outvars])
        tables = [x for x in dict.fromkeys(read) if not is_joint([x]) and x is not indices[3]]

        def part(invars: Sequence[Any], eqns: Sequence[Any], outvars: Sequence[Any]) -> Formula:
            live, kept = set(_variables(outvars)), list[Any]()
            for eqn in reversed(eqns):
                if live.intersection(eqn.outvars):
                    kept.insert(0, eqn)
                    live.update(_variables(eqn.invars))
            info = jaxpr.debug_info.with_unknown_names()
            return Formula(
                jaxpr.replace(
                    constvars=[], invars=invars, eqns=kept, outvars=outvars, debug_info=info
                )
            )

        operands = [score, indices[3], *entries, *tables]
        return cls(
            closed_over=tuple(map(jnp.asarray, closed.consts)),
            dense=tuple(dense),
            to_tables=part([*indices, *jaxpr.constvars], jaxpr.eqns, tables),
            formula=part(operands, joint, jaxpr.outvars[:1]),
            with_slope=None if is_mask else part(operands, joint, jaxpr.outvars),
            axes=tuple(needed_by([x]) for x in tables),
            query_table=len(entries) + tables.index(indices[2]) if indices[2] in tables else None,
        )

    @property
    def changes_nothing(self) -> bool:
        return self.formula.jaxpr.outvars[0] is self.formula.jaxpr.invars[0]

    def at(self, indices: Sequence[jax.Array], dense: Sequence[jax.Array]) -> Mod:
        """For the four indices, each shaped to broadcast to [B, H, T, S]."""
        unused, tables = jnp.zeros((1,) * 4, jnp.int32), []
        arrays = [x[None, None, None, None] for x in self.closed_over]
        for n, axes in enumerate(self.axes):
            own = (x if name in axes else unused for name, x in zip(_INDICES, indices, strict=True))
            tables.append(self.to_tables.over(4, *own, *arrays)[n])
        return Mod(
            tables=(*dense, *tables),
            formula=self.formula,
            with_slope=self.with_slope,
            query_table=self.query_table,
        )


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [x for x in atoms if not isinstance(x, Literal)]
