import gc
import os
import sys
from pathlib import Path

# The kernel interpreter blocks one of XLA's CPU threads for each warpgroup, and deadlocks on a
# machine with fewer. Several test processes may share one GPU.
os.environ.setdefault("PJRT_NPROC", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Compilation is most of the suite's time, and XLA's older CPU code generator, with fewer
# optimizations, takes half as long. CI runs the slow tests of a trained model, and those that
# depend on rounding, with the settings that users get.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true "
    "--xla_backend_optimization_level=1 "
    # Timing a matmul's algorithms takes minutes when processes share a GPU.
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false",
)

import dataclasses
import re

import hypothesis
import jax
import pytest
import support
import vocabularies
from support import CARD, HAS_KERNELS, add_tokenizer, copy_model, interpreted

import lcattn
from lcattn.cli import main
from lcattn.engine import config as engine_config
from lcattn.engine.cache import manager
from lcattn.engine.runner import step_inputs
from lcattn.models.quantization import quantized_matmul
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives import private_jax

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def shared_programs(tmp_path_factory):
    """The processes of one run share what they compile, in a folder that starts empty.

    CI names one for all of its runs.
    """
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    folder = os.environ.get("LCATTN_TEST_PROGRAMS") or folder / "programs"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def make_room_for_programs():
    """Every compiled program takes memory mappings. Linux allows 65,530, and XLA then crashes."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 25_000:
        support.shared_llm.cache_clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="module", autouse=True)
def room_after_each_module():
    yield
    make_room_for_programs()


@pytest.fixture(autouse=True)
def room_after_each_exhaustive_test(request):
    yield
    if request.node.get_closest_marker("exhaustive"):
        make_room_for_programs()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        in_ci, is_slow = item.get_closest_marker("in_ci"), item.get_closest_marker("slow")
        if in_ci and is_slow and not re.search(in_ci.args[0], item.callspec.id):
            item.add_marker(pytest.mark.exhaustive)
        if item.get_closest_marker("gpu") and not HAS_KERNELS:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU from Ampere on"))


SMALL_CARDS = {"cp.async": Card(8, 6), "TMA": Card(12, 0)}
KERNELS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("pallas", *SMALL_CARDS)]


def backend_for(case):
    """Yields a back end's name. A Hopper card also runs the portable kernels of the small cards."""
    if case in SMALL_CARDS:
        if not CARD.has_wgmma:
            pytest.skip("this card runs the portable kernels as its own")
        with private_jax.standing_in_for(SMALL_CARDS[case]):
            yield "pallas-portable"
    else:
        yield lcattn.choose_backend("float16", 64, case).name


@pytest.fixture(params=["xla", *KERNELS])
def backend(request):
    yield from backend_for(request.param)


@pytest.fixture(params=KERNELS)
def kernels(request):
    yield from backend_for(request.param)


INTERPRETED = [
    "interpreted pallas",
    pytest.param("interpreted pallas-portable", marks=pytest.mark.slow),
]


def interpreted_or_real(case):
    if not case.startswith("interpreted"):
        yield from backend_for(case)
    elif jax.default_backend() != "cpu":
        pytest.skip("the real kernels run instead")
    else:
        with interpreted():
            yield case.split()[1]


@pytest.fixture(params=["xla", *INTERPRETED, *KERNELS])
def anywhere(request):
    """Like `backend`, but with no GPU the kernels are interpreted, with race detection."""
    yield from interpreted_or_real(request.param)


@pytest.fixture(params=[*INTERPRETED, *KERNELS])
def any_kernels(request):
    for name in interpreted_or_real(request.param):
        with quantized_matmul.backend(name):
            yield name


@pytest.fixture
def dtype(backend):
    """The most exact type that the back end takes."""
    return "float32" if backend == "xla" else "float16"


@pytest.fixture
def compilations():
    """A list that gains an entry for each XLA compilation."""
    seen = []

    def listen(event, *_, **__):
        if "backend_compile" in event:
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def shared_decodes(monkeypatch):
    """Gains an entry for each step of decode alone that read a prefix by group."""
    seen, build = [], step_inputs.for_forward

    def watched(batch, memory):
        inputs = build(batch, memory)
        if inputs.metadata[0].shared is not None and not batch.chunks:
            seen.append(inputs.metadata[0].shared)
        return inputs

    monkeypatch.setattr(step_inputs, "for_forward", watched)
    return seen


@pytest.fixture
def stacked_weights(monkeypatch):
    """Decode then runs blocks of layers with their small weights in stacks, as on a GPU."""
    tuning = dataclasses.replace(engine_config.CPU_TUNING, decode_layers=8, stacked_bytes=2**14)
    monkeypatch.setattr(engine_config, "CPU_TUNING", tuning)


@pytest.fixture
def short_documents(monkeypatch):
    """The tiers then keep any prompt that fills a page."""
    monkeypatch.setattr(manager, "DOCUMENT_TOKENS", 256)


@pytest.fixture
def model(tmp_path):
    """The folder of a tiny model with a tokenizer and a chat template."""
    return add_tokenizer(
        copy_model("qwen3", tmp_path / "model"), template="{{ messages[0].content }}:"
    )


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    return vocabularies.byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command in this process, and returns its exit status, output and error output."""
    monkeypatch.setattr(main, "_configure_process", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lcattn", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main.main()
        return end.value.code, *capsys.readouterr()

    return run
