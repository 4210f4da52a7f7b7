"""The package as a user installs it: from a wheel or a git URL, on the oldest versions
that it declares and on the newest JAX.
"""

import os
import subprocess
import sys
import tomllib

import huggingface_hub.constants
import pytest
from support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.hub, pytest.mark.timeout(1200)]


PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
FLOORS = [x.replace(">=", "==") for x in PROJECT["dependencies"] + EXTRAS["plot"] + EXTRAS["serve"]]
USES_EACH_LIBRARY = ["accidents", "batch", "chat", "cli", "orbax", "protocol", "text"]
USES_EACH_LIBRARY += ["answers", "server"]
CALLS_PALLAS = ["kernels_on_cpu", "cards"]  # It changes quickly.


@pytest.mark.parametrize(
    ("versions", "tests"),
    [(FLOORS, USES_EACH_LIBRARY), (["jax==0.12.1"], CALLS_PALLAS)],
    ids=["floors", "newest JAX"],
)
def test_it_runs_beside_the_users_own_models_module(tmp_path, versions, tests):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    environment.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (tmp_path / "models.py").write_text("MINE = True\n")
    run(sys.executable, "-m", "venv", "venv")
    pip, python, command = (
        tmp_path / "venv" / "bin" / name for name in ("pip", "python", "lcattn")
    )
    run(pip, "wheel", "--no-deps", url := f"git+{ROOT.as_uri()}")
    for source in (next(tmp_path.glob("*.whl")), url):
        run(pip, "install", "--no-compile", source, *versions)
        assert "Paris" in run(command, "generate", "--prompt=What is the capital of France?")
        run(python, "-c", "import lcattn, models; assert models.MINE and lcattn.models.Decoder")
        run(pip, "uninstall", "--yes", "lcattn")
    tools = ["hypothesis", "openai", "pytest", "pytest-timeout"]
    run(pip, "install", "--no-compile", *tools, *versions)
    files = [ROOT / "tests" / f"test_{name}.py" for name in tests]
    run(python, "-m", "pytest", *files)
    if tests == CALLS_PALLAS:  # The portable kernels' tests are slow ones.
        run(python, "-m", "pytest", *files, "-m", "slow", "-k", "lowers_for_cuda")
