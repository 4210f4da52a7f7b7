"""Checks on settings and arrays, with messages that give the value and the rule."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lcattn.shapes import UNBOUNDED

DTYPES = ("bfloat16", "float16", "float32")
_DTYPE_OBJECTS = frozenset(map(jnp.dtype, DTYPES))  # Finding a type's name takes 10 us.


def whole_number(name: str, value: Any, minimum: int, maximum: int = UNBOUNDED - 1) -> int:
    """Returns `value` as an int, if it is one in `[minimum, maximum]`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name}={value!r:.60} must be a whole number, {minimum:,} or more")
    if not minimum <= int(value) <= maximum:
        bound = f"{minimum:,} or more" if int(value) < minimum else f"{maximum:,} or less"
        raise ValueError(f"{name}={value} must be {bound}")
    return int(value)


def real_number(
    name: str, value: Any, *, above: float | None = 0, at_most: float = math.inf
) -> float:
    """Returns `value` as a finite float in `(above, at_most]`; `above=None` also admits 0."""
    if getattr(value, "shape", None) == () and np.asarray(value).dtype != bool:
        value = float(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    in_range = is_number and value <= at_most and (value >= 0 if above is None else value > above)
    if in_range and value < 1e38:  # Settings reach the device as float32.
        return float(value)
    rule = "0 or more" if above is None else f"above {above:g}"
    rule += f" and at most {at_most:g}" if at_most < math.inf else ""
    raise ValueError(f"{name}={value!r:.60} must be a finite number, {rule}")


def signed_number(name: str, value: Any) -> float:
    """Returns `value` as a finite float of either sign."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not -1e38 < value < 1e38:
        raise ValueError(f"{name}={value!r:.60} must be a finite number")
    return float(value)


def host_or_traced(x: Any) -> Any:
    """A NumPy array, unless `x` is traced, or is a list that holds traced values."""
    try:
        return np.asarray(x)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(x)


def as_array(x: ArrayLike) -> jax.Array:
    """Unlike `jnp.asarray`, compiles nothing."""
    return x if isinstance(x, jax.Array) else jax.device_put(host_or_traced(x))


def check_dtypes(arrays: dict[str, jax.Array]) -> None:
    dtypes = {x.dtype for x in arrays.values()}
    if len(dtypes) > 1 or dtypes.pop() not in _DTYPE_OBJECTS:
        found = ", ".join(f"{name} is {x.dtype}" for name, x in arrays.items())
        raise ValueError(f"{found}; cast them all to one of bfloat16, float16 and float32")


def set_fields(frozen: object, **fields: Any) -> None:
    """Stores checked values on a frozen dataclass."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)
