"""Compiles every kernel through ptxas for a card, with no GPU, and prints what each one uses.

It needs JAX's CUDA plugin and ptxas, but no driver:

    pip install jax-cuda13-plugin nvidia-cuda-nvcc
    python scripts/compile_kernels.py 8.6 --head-dims 64 128
"""

import argparse
import ctypes
import dataclasses
import functools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import lcattn
from lcattn.attn import backends
from lcattn.attn.api import modified_attention
from lcattn.attn.backends.pallas import HOPPER
from lcattn.attn.backends.protocol import Backend
from lcattn.attn.recurrent.delta_rule import DeltaRule
from lcattn.fp8 import FP8, FP8_BITS
from lcattn.models.quantization import quantized_matmul
from lcattn.pallas_kernels.attention.decode.transposed import LATENT_DIM
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.delta_rule.convolution import convolve
from lcattn.pallas_kernels.delta_rule.inputs import CHUNK, Pieces, Steps, Tokens
from lcattn.pallas_kernels.matmul import grouped_gemm
from lcattn.pallas_kernels.matmul.operands import Weights
from lcattn.pallas_kernels.plan import (
    BlockLists,
    Columns,
    Differentiated,
    IndexQueries,
    KeyRun,
    Labels,
    PagedKV,
    Probes,
    SegmentIds,
    State,
    TilePlan,
)
from lcattn.pallas_kernels.primitives import private_jax
from lcattn.pallas_kernels.primitives.layouts import HEAD_DIMS
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.scores import Scoring

type Case = tuple[Callable[..., Any], tuple[Any, ...]]

SCORING = Scoring(0.1)
_TARGET = """platform_name: "CUDA" device_description_str: "sm_{card}" gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 100
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
  block_dim_limit_x: 2147483647 device_memory_size: 80000000000
  cuda_compute_capability {{ major: {card.major} minor: {card.minor} {features} }} }}"""


def compile_for(
    card: Card, function: Callable[..., Any], *arguments: Any, jit: Any = jax.jit
) -> Any:
    """Compiles for arguments of these shapes. Mosaic refuses to pass the card's shared memory."""
    features = "feature_extension: ACCELERATED_FEATURES" if card.has_tma else ""
    target = _TARGET.format(card=card, shared=card.shared_bytes(), features=features)
    devices = topologies.get_topology_desc("card", "cuda", target_config=target, topology="1x1x1")
    on_card = jax.NamedSharding(jax.sharding.Mesh(devices.devices, ("x",)), jax.P())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card), arguments
    )
    with private_jax.compiling_for(card):
        return jit(function).lower(*shapes).compile()


def cases(
    backend: Backend, head_dim: int, dtype: str, fp8: bool, value_dim: int | None = None
) -> Iterator[tuple[str, Case]]:
    """Each kernel in each shape of walk, with dual chunk's segments and a paged cache."""

    def floats(*shape: int, dtype: Any = dtype) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    ints = functools.partial(floats, dtype=jnp.int32)
    heads, tiles, cache = 8, 32, floats(8192, 2, head_dim, dtype=FP8_BITS if fp8 else dtype)
    centres = floats(2, head_dim) if fp8 else None
    kv = PagedKV(
        k=cache,
        v=cache,
        page_table=ints(1, 32),
        lens=ints(1),
        centres=centres,
        page_size=256,
        value_dim=value_dim,
    )

    def walk(run: Any, q: Any, tile: tuple[int, int], **sparse: Any) -> Case:
        key_runs = ints(1, heads if "starts" in sparse else 1, tiles, 3, len(KeyRun._fields))
        plan = TilePlan(
            key_runs=key_runs, q_lens=ints(1), block_q=tile[0], block_kv=tile[1], **sparse
        )
        return functools.partial(run, scoring=SCORING), (q, kv, plan)

    def prefill(tile: tuple[int, int], **sparse: Any) -> Case:
        return walk(backend.prefill, floats(3, 1, tiles * tile[0], heads, head_dim), tile, **sparse)

    def decode(rows: int) -> Case:
        return walk(backend.decode, floats(3, 1, 1, 2 * rows, head_dim), backend.decode_tile(8192))

    def backward(forward: Case) -> Case:
        def run(q: Any, kv: PagedKV, plan: TilePlan, state: State) -> Differentiated:
            inputs = Differentiated(q, (kv.k, kv.v), ())
            return backend.backward(inputs, kv, plan, SCORING, state, state)

        q, _, plan = forward[1]
        unpaged = dataclasses.replace(kv, page_table=ints(1, 1), page_size=len(cache))
        state = floats(*q.shape[1:]), floats(*q.shape[1:-1], dtype="float32")
        return run, (q, unpaged, plan, state)

    starts, gathered = ints(1, heads, tiles, 8), floats(1, heads, 192, head_dim, dtype=cache.dtype)
    columns = Columns(k=gathered, v=gathered, keep=ints(1, heads, tiles, 6))
    yield "dense", prefill(backend.prefill_tile(8192, 8192))
    yield "blocks of 64", prefill((64, 64), starts=starts)
    yield "blocks of 128", prefill((128, 128), starts=starts)
    yield "lines", prefill((128, 192), starts=starts, columns=columns)
    yield "decode", decode(4)
    labels = Labels(ints(1, 8384), ints(1, 8384))
    packed = prefill(backend.prefill_tile(8192, 8192), segment_ids=SegmentIds(labels, labels))
    if not fp8:
        yield "segments", packed
        yield "dense backward", backward(prefill(backend.prefill_tile(8192, 8192)))
        yield "lines backward", backward(prefill((128, 192), starts=starts, columns=columns))
        yield "segments backward", backward(packed)
    yield "cascade", decode(backend.max_cascade_heads(head_dim))

    bounds = ints(1, 3, 64)
    probes = Probes(q=floats(3, 1, 64, heads, head_dim), lo=bounds, hi=bounds, scoring=SCORING)
    yield "block lse", (backend.block_lse, (probes, kv))
    yield "line sums", (backend.line_sums, (probes, kv, floats(1, heads, 64, dtype="float32")))
    states = [floats(640, head_dim)] * 5, [floats(640, dtype="float32")] * 5
    yield "merge", (backend.merge, states)


def option_cases(backend: Backend, head_dim: int, dtype: str) -> Iterator[tuple[str, Case]]:
    x = jax.ShapeDtypeStruct((1, 8192, 8, head_dim), dtype)
    run = functools.partial(modified_attention, backend=backend.name)
    if backend is HOPPER:
        in_fp8 = functools.partial(lcattn.attention, backend=backend.name, attention_dtype="fp8")
        lines = lcattn.Lines([[0]] * 8, [[999]] * 8)
        yield "fp8 dense", (in_fp8, (x, x, x))
        yield "fp8 lines", (functools.partial(in_fp8, pattern=lines), (x, x, x))
    yield "mods", (run, (x, x, x))
    yield "mods decode", (run, (x.update(shape=(1, 1, *x.shape[2:])), x, x))
    yield "mods backward", (jax.grad(lambda xs: run(*xs).sum()), ((x, x, x),))


def matmul_cases(mma: Mma, dtype: str) -> Iterator[tuple[str, Case]]:
    """Quantized decode, and experts at prefill."""
    shape: Any = jax.ShapeDtypeStruct

    def case(quantized: str, count: int, num_tokens: int) -> Case:
        weights = Weights(shape((count, 1024, 2048), quantized))
        if quantized != dtype:
            zeros = None if quantized == FP8 else shape((count, 1024, 16), "int8")
            weights = weights._replace(scales=shape((count, 1024, 16), "float32"), zeros=zeros)
        x, owners = shape((count, num_tokens, 2048), dtype), shape((count,), "int32")
        return functools.partial(grouped_gemm.multiply, mma, dtype=dtype), (x, weights, owners)

    def swiglu(plain: Case) -> Case:
        return lambda x, weights, owners: plain[0](x, weights, owners, up=weights), plain[1]

    for name, quantized in {"int4": "int4", "int8": "int8", "fp8": FP8}.items():
        yield f"{name} decode", case(quantized, 1, 1)
        yield f"{name} experts", case(quantized, 8, grouped_gemm.MAX_TOKENS)
    yield "experts", case(dtype, 8, grouped_gemm.MAX_TOKENS)
    if not mma.uses_wgmma:
        return
    for name, quantized in {"": dtype, "int4 ": "int4", "fp8 ": FP8}.items():
        yield f"{name}experts swiglu", swiglu(case(quantized, 8, grouped_gemm.MAX_TOKENS))
        yield f"{name}experts decode", case(quantized, 64, 32)
        yield f"{name}experts swiglu decode", swiglu(case(quantized, 64, 32))
    run, (x, weights, owners) = case(FP8, 8, grouped_gemm.MAX_TOKENS)
    x = jax.eval_shape(quantized_matmul.rounded, x.update(shape=(64, *x.shape[1:])))
    single = case(FP8, 1, 1)[1][1]
    for name, others in {
        "experts": (weights, owners.update(shape=(64,))),
        "matrix": (single, None),
    }.items():
        yield f"{name} in fp8", (run, (x, *others))
        yield f"{name} swiglu in fp8", swiglu((run, (x, *others)))


def hybrid_cases(backend: Backend, dtype: str) -> Iterator[tuple[str, Case]]:
    """In Qwen4's shapes, at a million tokens."""

    def floats(*shape: int, dtype: Any = dtype) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    def tokens(*shape: int) -> Tokens:
        keys, gates = floats(*shape, 16, 128), floats(*shape, 32, dtype="float32")
        return Tokens(keys, keys, floats(*shape, 32, 128), gates, gates)

    def paged(x: Any, **fields: Any) -> PagedKV:
        return PagedKV(k=x, v=x, page_table=ints(1, 4096), lens=ints(1), **fields)

    ints, rule = functools.partial(floats, dtype=jnp.int32), DeltaRule(backend.mma)
    states = floats(9, 32, 128, 128, dtype="float32")
    yield "delta rule prefill", (rule.extend, (tokens(8, CHUNK), states, Pieces(*[ints(8)] * 4)))
    yield "delta rule decode", (rule.step, (tokens(4), states, Steps(*[ints(4)] * 3)))
    recent = floats(4, 8192), floats(9, 3, 8192), Steps(*[ints(4)] * 3), floats(4, 8192)
    yield "convolution decode", (convolve, recent)
    choose, keys = functools.partial(backend.best_blocks, count=512), floats(2**18, 1, 128)
    for name, count in (("prefill", 128), ("decode", 1)):
        queries = IndexQueries(floats(1, count, 4, 128), ints(1, count))
        yield f"indexer {name}", (choose, (queries, paged(keys, page_size=64)))
    lists = BlockLists(rows=ints(8), starts=ints(8, 513), lo=ints(8), hi=ints(8), block_size=4)
    attend = functools.partial(backend.attend_blocks, scoring=SCORING)
    for name, stored, centres in (("", dtype, None), ("fp8 cache ", FP8_BITS, floats(2, 256))):
        kv = paged(floats(2**20, 2, 256, dtype=stored), page_size=256, centres=centres)
        yield f"{name}query blocks", (attend, (floats(8, 16, 256), kv, lists))


def measure(card: Card, case: Case) -> dict[str, int]:
    """The most that any kernel of the case uses, by ptxas's account."""
    # Mosaic prints that account. Sent to a folder, it would come with large dumps.
    with tempfile.TemporaryFile("w+") as output, open(os.dup(1)) as stdout:
        os.dup2(output.fileno(), 1)
        try:
            compile_for(card, case[0], *case[1])
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(stdout.fileno(), 1)
        output.seek(0)
        log = output.read()
    counts = {"registers": r"Used (\d+) registers", "spilled_bytes": r"(\d+) bytes spill stores"}
    return {name: max(map(int, re.findall(pattern, log))) for name, pattern in counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("capability", help="such as 8.6")
    parser.add_argument("--head-dims", type=int, nargs="+", choices=HEAD_DIMS, default=HEAD_DIMS)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--backend", choices=["pallas", "pallas-portable"], default="pallas")
    parser.add_argument("--only", nargs="+", help="the names of the cases to compile")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    # Spills depend on ptxas's version, and Mosaic would prefer the system's to pip's.
    pips_ptxas = Path(os.environ["MOSAIC_GPU_CUDA_ROOT"], "bin")
    os.environ["PATH"] = f"{pips_ptxas}{os.pathsep}{os.environ['PATH']}"
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    card = Card.parse(arguments.capability)
    device = jax.devices()[0]
    for head_dim in arguments.head_dims:
        with private_jax.compiling_for(card):
            chosen = backends.resolve(arguments.backend, arguments.dtype, head_dim, device)
        every = list(cases(chosen.backend, head_dim, arguments.dtype, fp8=False))
        from_fp8 = cases(chosen.backend, head_dim, arguments.dtype, fp8=True)
        every += [(f"fp8 cache {name}", case) for name, case in from_fp8 if name != "merge"]
        every += option_cases(chosen.backend, head_dim, arguments.dtype)
        if head_dim == arguments.head_dims[0]:
            for name, fp8 in (("latent decode", False), ("fp8 cache latent decode", True)):
                of_latents = cases(chosen.backend, LATENT_DIM, arguments.dtype, fp8, value_dim=512)
                every.append((name, dict(of_latents)["decode"]))
            narrow = cases(chosen.backend, 192, arguments.dtype, fp8=False, value_dim=128)
            every.append(("narrow values", dict(narrow)["dense"]))
            every += matmul_cases(Mma(card, chosen.backend is HOPPER), arguments.dtype)
            every += hybrid_cases(chosen.backend, arguments.dtype)
        for name, case in every:
            if arguments.only is None or name in arguments.only:
                row = {"head_dim": head_dim, "case": name, **measure(card, case)}
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
