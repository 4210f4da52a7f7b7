"""Notices a user's changes to a model, so that no cached page or program outlives them."""

import operator
from typing import Any

import jax
import numpy as np
from flax import nnx

from lcattn.checksum import attributes, class_attributes, is_plain
from lcattn.digest import digest
from lcattn.models.module_tree import modules

_LIBRARIES = ("lcattn.", "flax.", "jax.", "jaxlib.")


class ChangeTracker:
    """Tells whether anything in a tree has been set. Flattening it again takes milliseconds."""

    def __init__(self, root: Any) -> None:
        nodes: list[Any] = []
        jax.tree.flatten(root, is_leaf=nodes.append)  # type: ignore[arg-type]
        self._root, self._nodes = root, [x for x in nodes if not isinstance(x, jax.Array)]
        self._variables = [x for x in self._nodes if isinstance(x, nnx.Variable)]
        self._others = [x for x in self._nodes if not isinstance(x, nnx.Variable)]
        values = [*self._others, *map(nnx.Variable.get_raw_value, self._variables)]
        self._on_host = [x for x in values if isinstance(x, np.ndarray)]
        self._containers = [x for node in self._others for x in _containers(node)]
        self._seen, self._seen_content = self._members(), self._content()

    def has_changed(self, root: Any) -> bool:
        now = self._members()
        is_same = len(now) == len(self._seen) and all(map(operator.is_, now, self._seen))
        return not is_same or root is not self._root or self._content() != self._seen_content

    def _content(self) -> bytes:
        """Of what can change in place."""
        return digest((self._on_host, _plain_values(self._containers)))

    def _members(self) -> list[Any]:
        members = [*map(type, self._nodes), *map(nnx.Variable.get_raw_value, self._variables)]
        for node in self._others:
            members.append(node)
            if isinstance(node, dict):
                members += (*node, *node.values())
            elif isinstance(node, list):
                members += node
            else:
                members += getattr(node, "__dict__", {}).values()
        return members


def note_plain_values(root: Any) -> None:
    """Makes the numbers and strings in modules' containers part of the tree's structure.

    Copies of a module share them, so JAX would take one that has changed for the same.
    """
    for _, module in modules(root, nnx.Module):
        if containers := _containers(module):
            module._plain_values = _plain_values(containers)  # type: ignore[attr-defined]


def _containers(node: Any) -> list[list | dict | type]:
    """The lists and dicts that it holds, the attributes of a user's objects, and a user's class."""
    held = getattr(node, "__dict__", {}).values()
    users = (x for x in held if not callable(x) and not type(x).__module__.startswith(_LIBRARIES))
    found = (x if isinstance(x, list | dict) else getattr(x, "__dict__", None) for x in users)
    own_class = type(node) if class_attributes(type(node)) else None
    return [x for x in (*found, own_class) if x is not None]


def _plain_values(root: Any) -> tuple:
    """At any depth. Arrays are left out, since a module may record its activations in a list."""
    found, waiting, seen = [], [root], dict[int, Any]()
    while waiting:
        x = waiting.pop()
        if isinstance(x, int | float | str | np.generic):
            found.append(x)
        elif id(x) not in seen:
            seen[id(x)] = x
            if isinstance(x, list | tuple | dict):
                waiting += x.items() if isinstance(x, dict) else x
            elif isinstance(x, type):
                waiting += class_attributes(x)
            elif is_plain(x) and not callable(x):
                waiting += attributes(x).items()
    return tuple(found)
