"""Lists the public interface. Run it to add new names to `fixtures/interface.json`."""

import dataclasses
import inspect
import json
from pathlib import Path

import typer.main

import lcattn
from lcattn.attn.patterns import Pattern
from lcattn.attn.patterns.hook import BlockGrid
from lcattn.checkpoints.tokenizer import Tokenizer
from lcattn.cli.main import app
from lcattn.engine.frontend.calls import Stream
from lcattn.engine.frontend.params import ScoredContinuation

RELEASED = Path(__file__).parent / "fixtures" / "interface.json"
INTERNAL = {
    *("select", "check_shape", "causal_only", "looks_ahead", "arrays", "for_layer", "fingerprint"),
    *("decode_pattern", "is_sparse", "cache_window", "limiting_window", "workspace_bytes"),
    *("definition", "wanted_recall", "weight_formats", "experts", "latent"),
    *("forward", "cache_shape", "eos_ids", "token_bytes", "encode_chat", "as_text"),
}
"""What the engine asks of patterns, modules and the tokenizer. Users are not promised these."""


def current():
    """Each public name with its arguments in order, as `name` or `name=default`.

    A `*` marks those that cannot be given by position.
    """
    found = dict(_commands("$ lcattn", typer.main.get_command(app)))
    for kind in (
        Stream,
        Tokenizer,
        ScoredContinuation,
        BlockGrid,
    ):  # Users get these, and make none.
        found |= {kind.__name__: [], **_members(kind.__name__, kind)}
    exported = {name: getattr(x, name) for x in (lcattn, lcattn.models) for name in x.__all__}
    del exported["models"]
    for name, value in exported.items():
        found[name] = _arguments(value)
        if inspect.isclass(value):
            found |= _members(name, value)
    return found


def _members(name, kind):
    fields = [x.name for x in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    members = dict.fromkeys(fields)
    for base in kind.__mro__:
        if base.__module__.startswith("lcattn"):
            members |= {key: getattr(kind, key) for key in vars(base) if key not in fields}
    if issubclass(kind, Pattern):
        del members["check_model"]
    if kind is not Pattern:
        members = {key: x for key, x in members.items() if key not in ("keys", "dense_end")}
    return {
        f"{name}.{key}": _arguments(value) if inspect.isroutine(value) else []
        for key, value in members.items()
        if (key == "__call__" or not key.startswith("_")) and key not in INTERNAL
    }


def _arguments(function):
    function = function.__init__ if inspect.isclass(function) else function
    return [
        "*" * (x.kind is x.KEYWORD_ONLY) + str(x.replace(annotation=x.empty))
        for x in inspect.signature(function).parameters.values()
        if x.name != "self" and not x.name.startswith("_")
    ]


def _commands(name, command):
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)
    yield name, [f"*{x.opts[0]}" + f"={x.default!r}" * (not x.required) for x in command.params]


if __name__ == "__main__":
    lines = (f"  {json.dumps(name)}: {json.dumps(x)}" for name, x in sorted(current().items()))
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
