"""The package's structure, and the examples in its documents."""

import ast
import subprocess
import sys

from support import ROOT

LAYERS = [{"shapes", "checks", "files", "progress"}, {"distributed"}] + [
    {name}
    for name in (
        "pallas_kernels",
        "attn",
        "models",
        "checkpoints",
        "engine",
        "analysis",
        "batch",
        "cli",
    )
]


def python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)


def test_imports_point_one_way():
    allowed = set()
    for layer in LAYERS:
        allowed |= layer
        paths = [path for name in layer for path in (ROOT / "lcattn" / name).rglob("*.py")]
        paths += [path for name in layer for path in (ROOT / "lcattn").glob(f"{name}.py")]
        assert paths
        for path in paths:
            for node in ast.walk(ast.parse(path.read_text())):
                names = [
                    alias.name
                    for alias in getattr(node, "names", [])
                    if isinstance(alias, ast.alias)
                ]
                for name in (
                    [f"{node.module}.{n}" for n in names]
                    if isinstance(node, ast.ImportFrom)
                    else names
                ):
                    top, *rest = name.split(".")
                    assert top not in ("models", "pallas_kernels", "torch"), (path, name)
                    assert top != "lcattn" or (rest and rest[0] in allowed), (path, name)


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
