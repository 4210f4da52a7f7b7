"""A batch knows a user's pattern again in the next process, unless it may attend other keys."""

import os
import re
import subprocess
import sys

import pytest

SOURCE = """
import collections, dataclasses, enum, functools, logging, pathlib, threading, types
import jax, numpy as np, lcattn
from flax import nnx

WIDTH, SETTINGS = {a_global}, dict(width={in_a_global})
scores = {an_unused_global}

def helper(x):
    return x + {in_a_helper}

@jax.jit
def jitted(x):
    return x + {in_a_jitted_helper}

def closure(n):
    return lambda: n

def table(n):
    return np.insert(np.zeros(2000), 1000, n)

@dataclasses.dataclass(slots=True)
class Config:
    table: np.ndarray
    hidden: int = dataclasses.field(repr=False)

class Plain:
    def __init__(self, n):
        self.n, self.itself, self.lock = n, self, threading.Lock()

    def __call__(self):
        return {in_a_call}

class Made:
    def __init__(self):
        self.n = {in_a_constructor}

class Kind(enum.Enum):
    A1 = "a"
    A2 = "b"

class Base(lcattn.Pattern):
    width = {a_class_attribute}

    @property
    def twice(self):
        return {in_a_property}

    @functools.cached_property
    def kept(self):
        return {in_a_cached_property}

    @staticmethod
    def method(default={a_default}):
        return {in_a_method}

class Mine(Base):
    def keys(self, grid):
        grid.scores(), Made()
        return [lcattn.Band(farthest=helper(jitted(WIDTH + SETTINGS[x]))) for x in {{"a", "b"}}]

pattern = Mine()
pattern.held = dict(
    config=Config(table({in_a_large_array}), {a_field_with_no_repr}),
    namespace=types.SimpleNamespace(of=np.array([1 + {last_digits} * 2.0**-40])),
    plain=Plain({in_an_object}),
    bound=Plain({in_a_bound_method}).__call__,
    closure=closure({in_a_closure}),
    partial=functools.partial(max, {in_a_partial}),
    shape=np.zeros(({a_shape}, 2 // {a_shape})),
    names={{"x", "y", "z", "{in_a_set}"}},
    key=jax.random.key({a_random_key}),
    module=nnx.Param(table({in_a_pytree})),
    kind=Kind.A{an_enum},
    pattern=lcattn.AShape(1, {in_a_built_in_pattern}),
    others=[logging.getLogger("mine"), pathlib.Path("{a_path}"), np.mean, jax.numpy.sin, object()],
)
"""
PLACES = list(dict.fromkeys(re.findall(r"(?<!{){(\w+)}", SOURCE)))


def source(changed=None):
    return SOURCE.format(**{name: 1 + (name == changed) for name in PLACES})


def fingerprint(changed=None):
    exec(
        compile(source(changed), "cell", "exec", dont_inherit=True), names := {"__name__": __name__}
    )
    return names["pattern"].as_it_stands().fingerprint()


@pytest.mark.parametrize("place", PLACES)
def test_a_change_counts_wherever_the_pattern_may_read_it(place):
    assert (fingerprint(place) == fingerprint()) == (place == "an_unused_global")


@pytest.mark.slow
def test_another_process_agrees():
    command = [sys.executable, "-c", f"{source()}\nprint(pattern.fingerprint())"]
    found = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert found.strip() == fingerprint()
