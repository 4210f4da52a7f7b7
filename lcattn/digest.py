"""A digest of all that a user's object holds now, to tell within a process that it has changed.

A repr would leave out the middle of an array, its last digits, and a plain object's attributes.
"""

import hashlib
import pickle
import types
from typing import Any


def digest(value: Any) -> bytes:
    state = hashlib.sha256()
    _Pickler(types.SimpleNamespace(write=state.update), pickle.HIGHEST_PROTOCOL).dump(value)
    return state.digest()


class _Pickler(pickle.Pickler):
    """What has no state to pickle, such as a function, a class or a lock, stands for itself."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is slice:
            return NotImplemented
        try:
            reduced = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # Each library refuses with an error of its own choice.
            reduced = None
        return reduced if isinstance(reduced, tuple) else (slice, (id(obj),))
