"""A user's `score_mod` and `mask_mod`, as a back end takes them: tables, and a formula over those.

A table holds what the function computes from the query alone, or from the key alone. So the formula
is only what joins the two, and a tile reads its part of each table by rows or by columns.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal

from lcattn.shapes import static

_IN_KERNELS = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "square"),
    *("exp", "exp2", "log", "tanh", "logistic", "sqrt", "rsqrt", "sin", "cos", "integer_pow"),
    *("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "xor", "not"),
    *("select_n", "convert_element_type", "one_minus_square", "reshard"),
}
_KERNEL_TYPES = ("float32", "int32", "bool")


class Formula:
    """A function of single numbers. Equal ones share compiled programs."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr = jaxpr
        atoms = [*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]
        literals = tuple(np.asarray(x.val).tobytes() for x in atoms if isinstance(x, Literal))
        self._key = (str(jaxpr), literals)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Formula{self._key}"

    def over(self, num_axes: int, *operands: jax.Array) -> list[jax.Array]:
        """For operands whose first axes broadcast together."""
        pairs = zip(operands, self.jaxpr.invars, strict=True)
        operands = tuple(_as_type(x, var.aval.dtype) for x, var in pairs)  # type: ignore[attr-defined]
        return _mapped(self._evaluate, num_axes, operands)

    def _evaluate(self, *operands: jax.Array) -> list[jax.Array]:
        """Under the caller's mesh. JAX's own evaluation would go back to that of the trace."""
        values = dict(zip(self.jaxpr.invars, operands, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

        for eqn in self.jaxpr.eqns:
            found = _apply(eqn.primitive, read(eqn.invars), eqn.params)
            results = found if eqn.primitive.multiple_results else [found]
            values |= zip(eqn.outvars, results, strict=True)
        return read(self.jaxpr.outvars)

    @functools.cached_property
    def obstacle(self) -> str | None:
        """What no kernel can trace, if there is any."""
        for eqn in self.jaxpr.eqns:
            avals: list[Any] = [x.aval for x in (*eqn.invars, *eqn.outvars)]
            if any(x.shape for x in avals):
                return "indexes an array by both the query and the key, or joins vectors of each"
            name, types = eqn.primitive.name, {x.dtype.name for x in avals}
            of_floats = name == "rem" and "float32" in types
            if name not in _IN_KERNELS or of_floats:
                return f"uses {name} on a score, or on both the query and the key"
            converted = ("bfloat16", "float16") * (name == "convert_element_type")
            if others := types.difference(_KERNEL_TYPES, converted):
                return f"computes in {others.pop()}"
        return None


def _apply(primitive: Any, operands: list[Any], params: dict[str, Any]) -> Any:
    """Kernels cannot lower the first three, which JAX adds for derivatives and for meshes."""
    if primitive.name == "add_any":
        return jnp.add(*operands)
    if primitive.name == "integer_pow" and params["y"] < 0:
        return 1 / math.prod(operands * -params["y"])
    if primitive.name == "reshard":
        return operands[0]
    return primitive.bind(*operands, **primitive.get_bind_params(params))


def _as_type(x: jax.Array, dtype: Any) -> jax.Array:
    return x if x.dtype == dtype else x != 0 if dtype == jnp.bool_ else x.astype(dtype)


def _mapped(function: Callable[..., Any], num_axes: int, operands: Sequence[jax.Array]) -> Any:
    if num_axes == 0:
        return function(*operands)
    axes = [None if len(x) == 1 else 0 for x in operands]
    return jax.vmap(
        lambda *xs: _mapped(function, num_axes - 1, xs), axes, axis_size=max(map(len, operands))
    )(*(x if axis == 0 else x[0] for x, axis in zip(operands, axes, strict=True)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Mod:
    """Its formulas take a score, the key's index, and an entry of each table."""

    tables: tuple[jax.Array, ...]  # each [B, H, T, S, ...], where any of those four may be 1
    formula: Formula = static()
    with_slope: Formula | None = static(default=None)
    """Also gives the derivative by the score, unless that is 1."""
    query_table: int | None = static(default=None)  # the one that is the query's index itself

    @property
    def obstacle(self) -> str | None:
        return (self.with_slope or self.formula).obstacle


class Mods(NamedTuple):
    score: Mod | None = None
    mask: Mod | None = None
    unmasked: jax.Array | None = None  # [B, H, query tiles, 2]: a range of keys that `mask` keeps

    @property
    def given(self) -> dict[str, Mod]:
        named = {"score_mod": self.score, "mask_mod": self.mask}
        return {name: mod for name, mod in named.items() if mod is not None}

    def with_tables(self, change: Callable[[jax.Array], jax.Array]) -> "Mods":
        return self._replace(
            score=jax.tree.map(change, self.score), mask=jax.tree.map(change, self.mask)
        )
