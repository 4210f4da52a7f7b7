"""The package's structure, and the examples in its documents."""

import ast
import collections
import dataclasses
import graphlib
import subprocess
import sys
import traceback

from flax import nnx
from support import ROOT, WIDE, greedy, load

from lcattn.attn.backends.xla import XLA
from lcattn.models import Decoder

LAYERS = [
    "version",
    "shapes",
    "fp8",
    "digest",
    "checksum",
    "checks",
    "files",
    "progress",
    "distributed",
    "pallas_kernels",
    "attn",
    "models",
    "checkpoints",
    "engine",
    "analysis",
    "protocol",
    "batch",
    "server",
    "llm",
    "cli",
]
SOURCES = {
    ".".join((folder / name).relative_to(ROOT).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse((folder / name).read_text())
    for folder, _, names in (ROOT / "lcattn").walk(follow_symlinks=True)
    for name in names
    if name.endswith(".py")
}
PACKAGES = {name.rpartition(".")[0] for name in SOURCES}


def imports(module):
    """The modules that `module` imports, or takes a name from."""
    found = set()
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in SOURCES else node.module for name in names}
    return found


def python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)


def test_imports_point_one_way():
    for module in SOURCES.keys() - {"lcattn", "lcattn.__main__"}:
        allowed = LAYERS[: LAYERS.index(module.split(".")[1]) + 1]
        for name in imports(module):
            top, *rest = name.split(".")
            assert top not in ("models", "pallas_kernels", "torch"), (module, name)
            assert top != "lcattn" or (rest and rest[0] in allowed), (module, name)


def test_imports_make_no_circle():
    graph = {module: imports(module) & SOURCES.keys() for module in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_no_module_uses_anothers_private_names():
    def is_private(name):
        return name.startswith("_") and not name.startswith("__")

    of_libraries = {"_replace", "_asdict", "_fields", "_exit"}
    for module, tree in SOURCES.items():
        nodes = list(ast.walk(tree))
        attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
        own = {x.attr for x in attributes if isinstance(x.ctx, ast.Store)} | of_libraries
        own |= {x.name for x in nodes if isinstance(x, ast.FunctionDef | ast.AsyncFunctionDef)}
        own |= {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        used = {x.attr for x in attributes} | {x.name for x in nodes if isinstance(x, ast.alias)}
        assert set(filter(is_private, used)) <= own, module


def test_the_scheduler_needs_nothing_that_runs_a_model():
    reached, new = set(), {"lcattn.engine.scheduler.scheduler"}
    while new:
        reached |= new
        new = set().union(*map(imports, new)) & SOURCES.keys() - reached
    assert not reached & {"lcattn.engine.runner.model_runner", "lcattn.engine.runner.programs"}


def test_no_folder_has_more_than_a_dozen_modules():
    assert (
        max(
            collections.Counter(x.rpartition(".")[0] for x in SOURCES if x not in PACKAGES).values()
        )
        <= 12
    )


def test_generate_reaches_the_back_end_in_16_frames(monkeypatch):
    depths = {}

    def count_frames(name):
        def counted(*arguments, original=getattr(type(XLA), name)):  # noqa: B008
            files = [frame.filename for frame in traceback.extract_stack()]
            depths[name] = 1 + sum(x.startswith(str(ROOT / "lcattn")) for x in files)
            return original(*arguments)

        monkeypatch.setattr(type(XLA), name, staticmethod(counted))

    for name in ("prefill", "decode"):
        count_frames(name)
    load(Decoder(dataclasses.replace(WIDE, mlp_size=24), rngs=nnx.Rngs(0))).generate([1], greedy(2))
    assert len(depths) == 2 and 10 < min(depths.values()) <= max(depths.values()) <= 16


def test_a_bare_import_of_models_is_refused():
    assert "import this package as lcattn.models" in python("import models").stderr


def test_importing_changes_no_setting_and_starts_no_device():
    done = python(
        "import os, jax, flax.nnx, jax.experimental.pallas.mosaic_gpu\n"
        "before, environment = dict(jax.config.values), dict(os.environ)\n"
        "import lcattn\n"
        "assert before.items() <= jax.config.values.items() and environment == os.environ\n"
        "jax.config.update('jax_num_cpu_devices', 2)  # Raises once a device has started.\n"
    )
    assert done.returncode == 0, done.stderr
