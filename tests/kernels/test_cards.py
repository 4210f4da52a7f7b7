"""Which kernels a card gets, that they compile for it, and `lcattn check`."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.mosaic import gpu as mgpu
from support import HAS_KERNELS, ROOT, WIDE, backend_named, greedy, load, random_prompt, tokens

import lcattn
from lcattn.analysis import kernel_checks
from lcattn.analysis.kernel_checks import FEATURE_CHECKS
from lcattn.attn import backends
from lcattn.attn.backends import first_use
from lcattn.attn.backends.pallas import HOPPER, PortableBackend
from lcattn.attn.backends.xla import XlaBackend
from lcattn.models import Decoder
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives import private_jax

KIB_PER_BLOCK = {"8.0": 163, "8.6": 99, "8.9": 99, "9.0": 227, "10.0": 227, "12.0": 99}
"""From the table of compute capabilities in NVIDIA's CUDA programming guide."""


def gpu(capability):
    return types.SimpleNamespace(
        platform="gpu", device_kind="a card", compute_capability=capability
    )


@pytest.mark.parametrize(("capability", "kib"), KIB_PER_BLOCK.items())
def test_each_card_gets_its_kernels(capability, kib):
    def choose(name, head_dim=128):
        return backends.resolve(name, "bfloat16", head_dim, gpu(capability)).choice

    assert Card.of(gpu(capability)).shared_bytes() == kib * 1024
    assert choose("pallas").name == ("pallas" if capability == "9.0" else "pallas-portable")
    assert ("cp.async" if capability[0] == "8" else "TMA") in choose("pallas-portable").reason
    assert {choose("auto", size).name for size in (8, 80, 256)} == {choose("pallas").name}
    assert choose("auto", 264).name == "xla"


@pytest.mark.parametrize("capability", ["7.5", "gfx942"])
def test_other_gpus_are_told_what_the_kernels_need(capability):
    with pytest.raises(NotImplementedError, match="NVIDIA GPU from Ampere on, not a card"):
        backends.resolve("pallas", "bfloat16", 128, gpu(capability))


def lower_portable():
    x = jax.ShapeDtypeStruct((1, 200, 1, 64), "float16")
    attend = functools.partial(lcattn.attention, backend="pallas-portable")
    return jax.jit(attend).trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("pose", [private_jax.standing_in_for, private_jax.compiling_for])
def test_amperes_copies_lower(pose):
    with pose(Card(8, 6)):
        assert "@mosaic_gpu" in lower_portable()


def test_a_private_name_that_jax_has_changed_is_explained(monkeypatch):
    monkeypatch.delattr(mgpu.utils, "_infer_arch")
    message = r"_infer_arch, which JAX .* has changed; install"
    with pytest.raises(NotImplementedError, match=message), private_jax.compiling_for(Card(8, 6)):
        pass
    with pytest.raises(NotImplementedError, match="a FragmentedArray's registers"):
        private_jax.relabelled(object(), None)


@pytest.mark.slow
def test_a_model_gives_the_same_answers_with_padded_heads(monkeypatch, shared_decodes):
    model = Decoder(dataclasses.replace(WIDE, head_dim=24), rngs=nnx.Rngs(0))
    prompts = [random_prompt(1100) + random_prompt(5, n) for n in range(3)]
    options = {"backend": "xla", "dual_chunk": lcattn.DualChunk(512, 64), "max_model_len": 2048}
    want = load(model, **options).generate(prompts, greedy(4, logprobs=0))

    class Padding(XlaBackend):
        def padded_head_dim(self, head_dim):
            return 32

    monkeypatch.setattr(backends, "XLA", Padding())
    llm = load(model, **options)
    got = llm.generate(prompts, greedy(4, logprobs=0))
    assert llm._engine.config.cache_bytes_per_token[0] == 2 * 2 * 2 * 32 * 4
    assert tokens(got) == tokens(want) and shared_decodes
    np.testing.assert_allclose([x.logprobs for x in got], [x.logprobs for x in want], atol=1e-4)


def test_check_names_the_kernels_that_are_wrong(run, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Faulty(XlaBackend):
        def merge(self, outs, lses):
            out, lse = super().merge(outs, lses)
            return out.at[0, -1, 0, 0].set(jnp.nan), lse

        def prefill(self, *_):
            raise RuntimeError("no kernel image")

    checks = {name: kernel_checks.CHECKS[name] for name in ("dense", "estimation", "merge")}
    monkeypatch.setattr("lcattn.cli.check.CHECKS", checks)
    monkeypatch.setattr(backends, "XLA", Faulty())
    status, out, _ = run("check", "--backend", "xla", "--length", 128, "--head-dim", 8)
    assert status == 1 and "RuntimeError: no kernel image" in out
    assert "FAILED: dense, merge." in out and jax.__version__ in out


def test_check_does_not_blame_a_kernel_for_a_full_device(run, monkeypatch):
    def too_large(setting):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1.5GiB")

    monkeypatch.setattr("lcattn.cli.check.CHECKS", {"dense": too_large})
    status, out, err = run("check", "--backend", "xla", "--length", 500)
    assert status != 0 and "FAILED" not in out and "passed" not in out
    assert "out of memory at --length 500" in err


def test_a_check_fails_on_bits_that_change():
    outs = iter(np.float32(1 + 1e-6 * np.arange(10)))
    trial = kernel_checks.Trial(lambda: (next(outs)[None], np.zeros(1)), (np.ones(1), np.zeros(1)))
    assert kernel_checks.judge(trial) == (0, False)


@pytest.mark.slow
def test_check_passes_through_xla(run):
    status, out, _ = run("check", "--backend", "xla", "--length", 300, "--head-dim", 16)
    assert status == 0 and out.count(" ok ") == 10, out


def test_check_passes_through_the_kernels(run, kernels):
    status, out, _ = run("check", "--backend", kernels)
    assert status == 0 and out.count(" ok ") == 27, out


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FEATURE_CHECKS)
def test_the_checks_of_features_pass(any_kernels, monkeypatch, name):
    monkeypatch.setattr(kernel_checks, "NUM_Q_HEADS", 2)
    monkeypatch.setattr(kernel_checks, "_RUNS", 2)
    length = 3000 if HAS_KERNELS else 130
    backend = backend_named(any_kernels)
    setting = kernel_checks.Setting(backend=backend, dtype="float16", head_dim=64, length=length)
    error, repeats = kernel_checks.judge(FEATURE_CHECKS[name](setting))
    assert 0 < error < kernel_checks.TOLERANCE["float16"] and repeats


@pytest.fixture(scope="session")
def cuda_compiler(tmp_path_factory):
    """A folder with JAX's CUDA plugin and ptxas, which would slow every other test's start."""
    folder = tmp_path_factory.mktemp("cuda")
    plugin = [f"jax-cuda13-{part}=={jax.__version__}" for part in ("plugin", "pjrt")]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
    subprocess.run(
        [*install, "-c", ROOT / "constraints.txt", *plugin, "nvidia-cuda-nvcc"], check=True
    )
    return folder


def compiled(cuda_compiler, *arguments, script=ROOT / "scripts" / "compile_kernels.py"):
    variables = {"PYTHONPATH": f"{cuda_compiler}:{ROOT}:{ROOT / 'scripts'}", "XLA_FLAGS": ""}
    done = subprocess.run(
        [sys.executable, script, *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


compiles = pytest.mark.skipif(sys.platform != "linux", reason="JAX's CUDA plugin is for Linux")
PORTABLE_CARDS = ["8.0", "8.6", "8.9", "10.0", "12.0"]


FILL_THE_REGISTERS = ("delta rule prefill", "indexer prefill", "indexer decode")
HYBRID_CASES = [*FILL_THE_REGISTERS[:2], "delta rule decode", "convolution decode", "query blocks"]


WIDE_HEAD_SPILLS = {
    "8.0": {("lines backward", 256): 24},
    "10.0": {("lines backward", 192): 28, ("lines backward", 256): 328},
    "12.0": {("lines backward", 256): 8, ("mods", 256): 16, ("mods backward", 256): 16},
}


def spills(rows):
    """By case and head size, but for those that the manual states for every card."""
    found = {(x["case"], x["head_dim"]): x["spilled_bytes"] for x in rows}
    allowed = dict.fromkeys(FILL_THE_REGISTERS, 192) | {"delta rule prefill": 208}
    return {key: n for key, n in found.items() if n > allowed.get(key[0], 0)}


@pytest.mark.in_ci("8.6")
@pytest.mark.slow
@compiles
@pytest.mark.parametrize("capability", PORTABLE_CARDS)
def test_each_portable_kernel_compiles_with_no_spills(cuda_compiler, capability):
    of_a_cache = ["lines", "decode", "block lse", "line sums", "latent decode"]
    cases = [*of_a_cache, *(f"fp8 cache {x}" for x in of_a_cache), "dense", "segments", "merge"]
    cases += ["blocks of 64", "blocks of 128", "cascade", "dense backward", "lines backward"]
    cases += ["int4 decode", "int8 decode", "fp8 experts", "experts", *HYBRID_CASES]
    rows = compiled(cuda_compiler, capability, "--head-dims=128", "--only", *cases)
    assert len(rows) == len(cases) and not spills(rows)


@pytest.mark.exhaustive
@pytest.mark.slow
@compiles
@pytest.mark.parametrize(("capability", "head_dim"), [("8.6", 256), ("8.9", 64), ("10.0", 192)])
def test_other_head_sizes_and_tiles_compile_in_float16(cuda_compiler, capability, head_dim):
    cases = ["dense", "blocks of 64", "blocks of 128", "lines", "decode", "cascade", "block lse"]
    options = ["--dtype", "float16", "--only", *cases, "line sums", "merge"]
    rows = compiled(cuda_compiler, capability, "--head-dims", str(head_dim), *options)
    assert len(rows) == 9 and not spills(rows)


@pytest.mark.slow
@pytest.mark.exhaustive
@compiles
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("capability", PORTABLE_CARDS)
def test_portable_kernels_spill_only_what_the_manual_states(cuda_compiler, capability):
    rows = compiled(cuda_compiler, capability)
    assert {row["head_dim"] for row in rows} == {64, 128, 192, 256}
    assert spills(rows) == WIDE_HEAD_SPILLS.get(capability, {})


@pytest.mark.slow
@compiles
def test_hoppers_kernels_of_features_compile(cuda_compiler):
    cases = ["dense backward", "int4 decode", "fp8 cache decode", "latent decode", "experts"]
    cases += [*HYBRID_CASES, "fp8 dense", "experts in fp8", "matrix swiglu in fp8"]
    rows = compiled(cuda_compiler, "9.0", "--head-dims=128", "--only", *cases)
    spilled = spills(rows)
    # Its loader takes registers, so the keys' kernel spills some scalars.
    assert spilled.pop(("dense backward", 128), 0) <= 48
    assert len(rows) == len(cases) and not spilled


TWO_PROJECTIONS = """
import jax
from compile_kernels import Card, compile_for
from lcattn.engine.runner import programs

jax.config.update("jax_platforms", "cpu")
shapes = [jax.ShapeDtypeStruct((rows, 4096), "bfloat16") for rows in (4, 2048, 4096)]
step = compile_for(Card(9, 0), lambda x, a, b: (x @ a.T, x @ b.T), *shapes, jit=programs.program)
print(step.as_text().count("[6144,4096]"))
"""


@pytest.mark.slow
@compiles
def test_a_step_does_not_join_the_weights_that_share_an_input(cuda_compiler):
    assert compiled(cuda_compiler, TWO_PROJECTIONS, script="-c") == [0]


def test_only_portable_kernels_that_auto_chose_are_checked(monkeypatch):
    compared = []
    monkeypatch.setattr(first_use, "default_device", lambda: types.SimpleNamespace(platform="gpu"))
    monkeypatch.setattr(first_use, "compare", lambda *arguments: compared.append(arguments[1]))
    for asked in ("auto", "pallas"):
        for chosen in (backends.XLA, HOPPER, PortableBackend(Card(8, 6))):
            first_use.check(asked, lcattn.attention, chosen, "bfloat16")
    assert compared == ["pallas-portable"]


def test_kernels_are_checked_once_on_a_new_card(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls, shapes = [], (((1, 9, 2, 8),) * 3,) * 2

    def kernels(factor):
        def attention(*arrays, backend):
            calls.append(backend)
            return lcattn.attention(*arrays, backend="xla") * (1 if backend == "xla" else factor)

        return lambda x: (
            first_use.compare(attention, "pallas-portable", "float32", shapes, jax.devices()[0])
            or x
        )

    for factor in (1.1, np.nan):
        with pytest.raises(RuntimeError, match='backend="xla"'):
            kernels(factor)(0)
    jax.jit(kernels(1))(0)
    count = len(calls)
    kernels(1.1)(0)
    assert len(calls) == count == 12
