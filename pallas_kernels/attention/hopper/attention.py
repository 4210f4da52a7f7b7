"""Launches the warp-specialised tile walk, for prefill and for decode."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.attention.hopper.compute import attend
from lcattn.pallas_kernels.attention.hopper.loader import load_tiles
from lcattn.pallas_kernels.attention.hopper.walk import Fp8Staging, RingWalk, Scratch
from lcattn.pallas_kernels.plan import KEY_ALIGNMENT, PagedKV, TilePlan
from lcattn.pallas_kernels.primitives.layouts import (
    MAX_NARROW_HEAD,
    ROWS,
    Ref,
    check_outer_axes,
    store_scattered,
    tile_buffer,
)
from lcattn.pallas_kernels.primitives.mma_sync import Buffer
from lcattn.pallas_kernels.primitives.pipeline import Ring
from lcattn.pallas_kernels.scores import Scoring
from lcattn.shapes import pad_axis, round_up

# Measured on an H100. Two stages of 192 keys fill shared memory, and a compute warpgroup needs all
# the registers that it can get to hold one tile's scores beside the last one's weights.
MAX_ROWS = 2 * ROWS
_LONG_TILE = (MAX_ROWS, 192)
DECODE_TILE = (1, 128)
_STAGES = 2
_SHORT_STEP = 64  # keys; for wide heads, and beside the staging of an fp8 cache
_FP8_KEYS = 256  # on their way at a time

# A short sequence, or a tile of a packed batch, wastes less of a narrower tile at its diagonal.
_SHORT_TILE = (MAX_ROWS, 128)
_MAX_SHORT_LEN = 4096
_ENOUGH_BLOCKS = 384  # about three for each multiprocessor


def prefill_tile(q_len: int) -> tuple[int, int]:
    return _SHORT_TILE if q_len <= _MAX_SHORT_LEN else _LONG_TILE


def _heads_per_block(kv: PagedKV, plan: TilePlan, num_heads: int) -> int:
    """A short walk is mostly start-up, which a block hides by serving several heads in turn."""
    batch, plans_per_tile, num_tiles = plan.key_runs.shape[:3]
    is_short = max(kv.capacity, num_tiles * plan.block_q) <= _MAX_SHORT_LEN
    heads_alike = plans_per_tile == 1 and plan.starts is None and plan.columns is None
    heads_alike &= not plan.mods.given
    if not (is_short and heads_alike and (plan.block_q, plan.block_kv) == _SHORT_TILE):
        return 1
    group_size, most = num_heads // kv.k.shape[1], batch * num_heads * num_tiles // _ENOUGH_BLOCKS
    return max((n for n in range(1, min(most, group_size) + 1) if group_size % n == 0), default=1)


def _step_and_values(kv: PagedKV, plan: TilePlan, *, split_keys: bool) -> tuple[int, int]:
    """The keys that shared memory holds in a stage, and the features of their values."""
    head_dim, longer = kv.k.shape[-1], 2 * _SHORT_STEP
    if head_dim <= MAX_NARROW_HEAD and kv.centres is None:
        return plan.block_kv, head_dim
    # DeepSeek's values are narrower than its keys, which leaves more room.
    is_narrow = head_dim <= 192 and (kv.value_dim or head_dim) <= MAX_NARROW_HEAD
    if is_narrow and plan.allows_step(longer) and not split_keys:
        return longer, min(head_dim, MAX_NARROW_HEAD)
    return _SHORT_STEP, head_dim


def launch(
    q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring, *, split_keys: bool
) -> tuple[jax.Array, jax.Array]:
    """The `Launch` of `common/launch.py`."""
    q = pad_axis(q, 2, round_up(q.shape[2], 8))  # TMA moves rows in eights.
    _, batch, q_len, num_heads, head_dim = q.shape
    check_outer_axes(batch, num_heads)
    num_tiles = plan.key_runs.shape[2]
    num_groups = -(-q_len // ROWS) if split_keys else plan.block_q // ROWS
    num_states = num_tiles if split_keys else 1
    out_dtype = jnp.dtype(jnp.float32) if split_keys else q.dtype
    heads_per_kv_head = num_heads // kv.k.shape[1]
    is_fp8 = kv.centres is not None
    lacks_room = head_dim > MAX_NARROW_HEAD or is_fp8
    step, value_dim = _step_and_values(kv, plan, split_keys=split_keys)
    is_narrowed = value_dim < head_dim
    heads_per_block = 1 if split_keys or lacks_room else _heads_per_block(kv, plan, num_heads)
    # Blocks that run together then read the same keys, which stay in L2.
    grid = {"row": batch, "head": num_heads // heads_per_block, "tile": num_tiles}
    if heads_per_block > 1:  # These blocks are few and long, so the longest of all go first.
        grid = {"tile": num_tiles} | grid
    # With a loop over heads or an fp8 cache, the tile is narrower and the loader needs registers.
    is_plain = heads_per_block == 1 and not is_fp8
    compute_registers, loader_registers = (240, 24) if is_plain else (224, 56)
    inputs, structure = jax.tree.flatten((q, kv, plan))

    def tile_walk(*refs: Ref) -> None:
        *input_refs, out_ref, lse_ref, smem = refs
        q_ref, kv_refs, plan_refs = jax.tree.unflatten(structure, input_refs)
        row, group = lax.axis_index("row"), lax.axis_index("group")
        head = lax.axis_index("head") * heads_per_block
        # Under a causal mask the last query tiles have the most work, so they start first.
        q_tile = num_tiles - 1 - lax.axis_index("tile")
        state = q_tile if split_keys else 0
        # Traced even where it is 0. TMA clips a tile that ends past its array, but
        # Pallas refuses one with a static start.
        q_start = q_tile * (0 if split_keys else plan.block_q)
        walk = RingWalk(
            q=q_ref,
            kv=kv_refs,
            plan=plan_refs,
            smem=smem,
            row=row,
            head=head,
            kv_head=lax.div(head, jnp.int32(heads_per_kv_head)),
            q_tile=q_tile,
            q_start=q_start,
            step=step,
            num_heads=heads_per_block,
        )

        def store(head: jax.Array, out: jax.Array, lse: jax.Array) -> None:
            rows = pl.ds(pl.multiple_of(q_start + group * ROWS, ROWS), ROWS)
            if is_narrowed:  # No buffer has this shape.
                store_scattered(out_ref.at[state, row, rows, head], out.astype(out_dtype))
                lse_ref[state, row, head, rows] = lse
                return
            out_smem = smem.q.tiles.at[0, group] if smem.out is None else smem.out.at[group]
            if heads_per_block > 1:  # The last head's result must have left these buffers.
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            out_smem[...] = out.astype(out_dtype)
            smem.lse[group] = lse
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(out_smem, out_ref.at[state, row, rows, head])
            plgpu.copy_smem_to_gmem(smem.lse.at[group], lse_ref.at[state, row, head, rows])

        @pl.when(group == num_groups)
        def _() -> None:
            if num_groups > 1:
                plgpu.set_max_registers(loader_registers, action="decrease")
            load_tiles(walk)

        @pl.when(group < num_groups)
        def _() -> None:
            if num_groups > 1:
                plgpu.set_max_registers(compute_registers, action="increase")
            num_rows = jnp.int32(q_len) if split_keys else plan_refs.q_lens[row] - q_start
            attend(walk, group, scoring, num_rows, store)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def ring(shape: tuple[int, ...], copies: int = 1) -> Ring:
        full = plgpu.Barrier(num_arrivals=copies, num_barriers=shape[0])
        free = plgpu.Barrier(num_arrivals=num_groups, num_barriers=shape[0])
        return Ring((Buffer(tile_buffer(shape, q.dtype), full),), free)

    has_out_buffer = split_keys or heads_per_block > 1
    q_stages = min(heads_per_block, 2)  # The next head's queries load during this one's walk.
    quantized = tile_buffer((_FP8_KEYS // step, step, head_dim), kv.k.dtype)
    landed = plgpu.Barrier(num_arrivals=2, num_barriers=_FP8_KEYS // step)
    scratch = Scratch(
        q=ring((q_stages, num_groups, ROWS, head_dim), copies=num_groups),
        k=ring((_STAGES, step, head_dim)),
        v=ring((_STAGES, step, value_dim)),
        quantized=Fp8Staging(quantized, quantized, landed) if is_fp8 else None,
        pieces=plgpu.Barrier(num_arrivals=2 * step // KEY_ALIGNMENT),
        turn=plgpu.Barrier(num_barriers=num_groups),
        out=tile_buffer((num_groups, ROWS, head_dim), out_dtype) if has_out_buffer else None,
        lse=plgpu.SMEM((num_groups, ROWS), jnp.float32),
    )
    # A copy of plain consecutive bytes is not clipped to its array, so lse holds whole tiles.
    lse_len = round_up(q_len, num_groups * ROWS)
    out_len = lse_len if is_narrowed else q_len
    out, lse = plgpu.kernel(
        tile_walk,
        out_type=(
            jax.ShapeDtypeStruct((num_states, batch, out_len, num_heads, value_dim), out_dtype),
            jax.ShapeDtypeStruct((num_states, batch, num_heads, lse_len), jnp.float32),
        ),
        scratch_types=(scratch,),
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=num_groups + 1,
        thread_name="group",
        # The rings' own barriers order every access to shared memory.
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
    )(*inputs)
    return pad_axis(out, 4, head_dim), lse
