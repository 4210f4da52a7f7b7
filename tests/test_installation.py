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
USES_EACH_LIBRARY = [
    "checkpoints/test_orbax.py::test_convert_makes_a_self_contained_folder",
    "checkpoints/test_chat.py",
    "cli/test_accidents.py::test_names_in_plots_are_plain_text",
    "cli/test_accidents.py::test_a_log_gets_occasional_plain_lines",
    "cli/test_cli.py::test_a_mistake_is_one_message_before_the_weights_load",
    "batch/test_batch.py::test_results_of_another_job_are_never_mixed_in",
    "protocol",
    "server/test_server.py::test_the_clients_own_schemas_and_tools",
    "server/test_server.py::test_the_small_routes",
]
CALLS_PALLAS = [  # It changes quickly. Hopper's and the portable kernels, and its private names.
    "kernels/test_kernels_on_cpu.py::test_attention_lowers_for_cuda",
    "kernels/test_kernels_on_cpu.py::test_interpreted_merge",
    "attn/test_delta_rule.py::test_states_move_through_their_slots_in_order",
    "attn/test_delta_rule.py::test_prefill_and_decode_lower_for_hopper",
    "attn/test_query_blocks.py::test_a_layer_at_a_million_tokens_lowers_with_a_bounded_workspace",
    "kernels/test_cards.py::test_amperes_copies_lower",
    "kernels/test_quantized_matmul.py::test_every_value_is_exact_at_each_place_of_a_word",
]


@pytest.mark.parametrize(
    ("versions", "tests"),
    [(FLOORS, USES_EACH_LIBRARY), (["jax==0.12.1"], CALLS_PALLAS)],
    ids=["a wheel on the floors", "a git URL on the newest JAX"],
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
    source = f"git+{ROOT.as_uri()}"
    if versions == FLOORS:
        run(pip, "wheel", "--no-deps", source)
        source = next(tmp_path.glob("*.whl"))
    run(pip, "install", "--no-compile", source, *versions)
    assert "Paris" in run(command, "generate", "--prompt=What is the capital of France?")
    run(python, "-c", "import lcattn, models; assert models.MINE and lcattn.models.Decoder")
    run(pip, "uninstall", "--yes", "lcattn")
    run(pip, "install", "--no-compile", "hypothesis", "openai", "pytest-timeout", *versions)
    run(python, "-m", "pytest", "-m", "not exhaustive", *(f"{ROOT}/tests/{x}" for x in tests))
