"""Makes a user's subclass of `Pattern` a pytree that compares by its content."""

import itertools
import types
import zlib
from typing import Any

import jax
import numpy as np

from lcattn.checks import set_fields

_serials = itertools.count(1)


def register(kind: Any) -> None:
    """Arrays among the attributes are traced. Any other attribute is static."""

    def flatten(pattern: Any) -> tuple[list[Any], tuple]:
        fields = _attributes(pattern)
        traced = vars(pattern).get("_traced") or tuple(
            name for name, x in fields.items() if isinstance(x, jax.Array | np.ndarray)
        )
        return [fields.pop(name) for name in traced], (traced, _Static(fields))

    def unflatten(rest: tuple, arrays: Any) -> Any:
        (traced, static), pattern = rest, object.__new__(kind)
        set_fields(pattern, **static.fields, **dict(zip(traced, arrays, strict=True)))
        set_fields(pattern, _traced=traced)  # JAX may put placeholders in the arrays' places.
        return pattern

    if not jax.tree_util.is_tree_node(kind):
        jax.tree_util.register_pytree_node(kind, flatten, unflatten)
    kind.__eq__ = lambda a, b: type(a) is type(b) and a.fingerprint() == b.fingerprint()
    kind.__hash__ = lambda pattern: hash(pattern.fingerprint())
    kind.definition = next(_serials)


def content(pattern: Any) -> str:
    """A checksum of the pattern's attributes, and of the code of its hook."""
    fields = _attributes(pattern) | {"dense_end": pattern.dense_end}
    parts = [_code(type(pattern).keys.__code__), repr(jax.tree.structure(fields)).encode()]
    for leaf in jax.tree.leaves(fields):
        is_array = isinstance(leaf, jax.Array | np.ndarray)
        parts.append(np.asarray(leaf).tobytes() if is_array else repr(leaf).encode())
    return f"{zlib.crc32(b'|'.join(parts)):08x}"


def _attributes(pattern: Any) -> dict[str, Any]:
    slots = getattr(pattern, "__slots__", ())
    found = vars(pattern) | {name: getattr(pattern, name) for name in slots}
    return {name: x for name, x in found.items() if name != "_traced"}


class _Static:
    """Attributes that may not be hashable, such as lists, as they stood when they were read."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields, self._text = fields, repr(fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


def _code(code: types.CodeType) -> bytes:
    constants = (
        _code(x) if isinstance(x, types.CodeType) else repr(x).encode() for x in code.co_consts
    )
    return b"|".join([code.co_code, repr(code.co_names).encode(), *constants])
