"""A checksum of a user's object and its code that is the same in the next process.

A repr would leave out the middle of an array and give an object's address. A pickle would know
code by its name alone.
"""

import argparse
import dis
import functools
import inspect
import re
import site
import sys
import types
import zlib
from collections.abc import Iterator, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LIBRARIES = sys.stdlib_module_names | {"lcattn", "flax", "jax", "jaxlib", "numpy"}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def checksum(value: Any, left_out: Set[str]) -> str:
    """`left_out` names the attributes that do not count."""
    return f"{_Walk(_package(type(value)), left_out).of(value):08x}"


def attributes(x: Any) -> dict[str, Any]:
    """Those in slots too."""
    state: Any = object.__getstate__(x)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    return {**(in_dict or {}), **in_slots}


def class_attributes(kind: type) -> list[tuple[str, Any]]:
    """Those that a user wrote, on it and on its bases."""
    own = (vars(x) for x in kind.__mro__ if _package(x) not in _LIBRARIES)
    return [(name, x[name]) for x in own for name in x if not name.startswith("__")]


def is_plain(x: Any) -> bool:
    """Whether it is a namespace, or an object of a class that no installed package defines."""
    is_namespace = isinstance(x, types.SimpleNamespace | argparse.Namespace)
    return is_namespace or not _is_installed(_package(type(x)))


class _Walk:
    """Other installed packages count by their names and reprs, so that they may be upgraded."""

    def __init__(self, package: str, left_out: Set[str]) -> None:
        self._package, self._left_out = package, left_out
        self._seen: dict[int, tuple[int, Any]] = {}  # Each is kept, so that no other takes its id.

    def of(self, x: Any) -> int:
        if isinstance(x, str | bytes | int | float | None):
            return zlib.crc32(repr(x).encode())
        if id(x) not in self._seen:
            self._seen[id(x)] = (0, x)  # It may hold itself.
            parts = list(map(self.of, self._parts(x)))
            parts = sorted(parts) if isinstance(x, Set) else parts
            self._seen[id(x)] = (zlib.crc32(repr(parts).encode()), x)
        return self._seen[id(x)][0]

    def _parts(self, x: Any) -> Iterator[Any]:
        by_attributes = is_plain(x) or self._is_users(type(x))
        if by_attributes and not isinstance(x, type):
            yield from (type(x), *self._named(attributes(x)))
        match x:
            case jax.Array() if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
                yield jax.random.key_data(x)
            case jax.Array() | np.ndarray():
                values = x.tolist() if x.dtype == object else zlib.crc32(np.asarray(x).tobytes())
                yield from (str(x.dtype), x.shape, values)
            case Mapping():
                yield from x.items()
            case list() | tuple() | Set():
                yield from x
            case types.FunctionType() if self._is_users(x):
                yield from (x.__code__, x.__defaults__, x.__kwdefaults__, x.__closure__)
                yield from self._named({n: x.__globals__.get(n) for n in _globals(x.__code__)})
            case types.CodeType():
                yield from (x.co_code, x.co_names, x.co_consts)
            case types.CellType():
                yield None if x == types.CellType() else x.cell_contents
            case type() if self._is_users(x):
                yield from (x.__bases__, *self._named(vars(x)))
            case types.MethodType():
                yield from (x.__func__, x.__self__)
            case functools.partial():
                yield from (x.func, x.args, x.keywords)
            case functools.cached_property():
                yield x.func
            case property():
                yield x.fget
            case type() | types.FunctionType() | types.ModuleType():
                yield x.__name__
            case _ if inspect.getattr_static(x, "__wrapped__", None):
                yield x.__wrapped__
            case _ if not by_attributes:
                leaves = jax.tree.leaves(x) if jax.tree_util.is_tree_node(type(x)) else ()
                yield from (_ADDRESS.sub("", repr(x)), *leaves)

    def _named(self, members: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """Python keeps its own records under most names that start with two underscores."""
        own = {name for name in members if not name.startswith(("__", "_abc_"))}
        own |= members.keys() & {"__init__", "__post_init__", "__call__", "__getitem__"}
        return [(name, members[name]) for name in sorted(own - self._left_out)]

    def _is_users(self, code: Any) -> bool:
        return (package := _package(code)) == self._package or not _is_installed(package)


def _package(code: Any) -> str:
    return str(code.__module__).partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    folders = (*site.getsitepackages(), site.getusersitepackages())
    return package in _LIBRARIES or file.startswith(folders)


def _globals(code: types.CodeType) -> set[str]:
    own = {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals(x) for x in code.co_consts if isinstance(x, types.CodeType)))
