"""Makes a user's pattern class a pytree, and tells when one of its instances has changed.

An `LLM` runs a copy from `as_it_stands`. That copy, and those that JAX rebuilds from it, carry the
attributes as they were first read, so a pattern that records what it sees compiles once a call.
"""

import copy
import itertools
from typing import Any

import jax
import numpy as np

from lcattn import checksum
from lcattn.checks import set_fields
from lcattn.digest import digest

_BOOKKEEPING = frozenset({"_traced", "_kept", "definition"})
_serials = itertools.count(1)


def register(kind: Any) -> None:
    """Arrays among the attributes are traced. Any other attribute is static."""

    def unflatten(rest: tuple, arrays: Any) -> Any:
        (traced, static), pattern = rest, object.__new__(kind)
        set_fields(pattern, **static.fields, **dict(zip(traced, arrays, strict=True)))
        set_fields(pattern, _traced=traced)  # JAX may put placeholders in the arrays' places.
        if static.original is not None:
            set_fields(pattern, _kept=(id(pattern), static))
        return pattern

    if not jax.tree_util.is_tree_node(kind):
        jax.tree_util.register_pytree_node(kind, _flatten, unflatten)
    kind.__eq__ = lambda a, b: type(a) is type(b) and _state(a) == _state(b)
    kind.__hash__ = _state
    kind.definition = next(_serials)


def as_it_stands(pattern: Any) -> Any:
    """A copy that counts as unchanged from now on, even if `keys` adds to a list that it holds."""
    original = kept.original if (kept := _kept(pattern)) else pattern
    _, (_, static) = _flatten(original)
    static.original = original
    own = copy.copy(original)
    set_fields(own, **attributes(original), definition=_state(original), _kept=(id(own), static))
    return own


def content(pattern: Any) -> str:
    """A checksum of the pattern's attributes and code, which batch outputs store."""
    return checksum.checksum(pattern, _BOOKKEEPING)


def _flatten(pattern: Any) -> tuple[list[Any], tuple]:
    fields = attributes(pattern)
    traced = vars(pattern).get("_traced") or tuple(x for x in fields if _is_array(fields[x]))
    arrays = [fields.pop(name) for name in traced]
    return arrays, (traced, _kept(pattern) or _Static(type(pattern), fields))


def _state(pattern: Any) -> int:
    if _kept(pattern) and "definition" in vars(pattern):  # A copy that JAX rebuilt has none.
        return pattern.definition
    return int.from_bytes(_digest(type(pattern), attributes(pattern)))


def _digest(kind: Any, fields: dict[str, Any]) -> bytes:
    return digest((kind.definition, checksum.class_attributes(kind), fields))


def _kept(pattern: Any) -> "_Static | None":
    owner, static = vars(pattern).get("_kept", (None, None))
    return static if owner == id(pattern) else None  # A user's `for_layer` may change a copy.


def attributes(pattern: Any) -> dict[str, Any]:
    found = checksum.attributes(pattern)
    return {name: found[name] for name in sorted(found.keys() - _BOOKKEEPING)}


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


class _Static:
    """Attributes that may not be hashable, such as lists, as they stood when they were read."""

    def __init__(self, kind: Any, fields: dict[str, Any]) -> None:
        self.fields, self._digest = fields, _digest(kind, fields)
        self.original: Any = None  # the user's pattern, if `as_it_stands` read them

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)
