"""The convolution before the delta rule, at decode. It shifts each state where that lies."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.delta_rule.inputs import Steps
from lcattn.pallas_kernels.primitives.layouts import Ref, aligned

CHANNEL_MULTIPLE = 128
"""A warpgroup's threads."""

_MAX_PER_THREAD = 8


def convolve(
    x: jax.Array, states: jax.Array, steps: Steps, filters: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For x [B, channels] and filters [taps, channels]. An idle row gives zeros.

    The blocks of a run's first row serve the whole run.
    """
    (batch, channels), slots = x.shape, jax.new_ref(states)
    per_thread = math.gcd(channels // CHANNEL_MULTIPLE, _MAX_PER_THREAD)
    width = per_thread * CHANNEL_MULTIPLE
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=per_thread)

    def conv_step(x: Ref, filters: Ref, sources: Ref, targets: Ref, lens: Ref, out: Ref) -> None:
        first, part = lax.axis_index("row"), aligned(lax.axis_index("part") * width, width, width)

        def load(source: Ref) -> list[jax.Array]:
            rows = (source.at[n, part] for n in range(source.shape[0]))
            return [plgpu.load(row, layout=layout, optimized=False) for row in rows]

        @pl.when(lens[first] > 0)
        def _() -> None:
            weights = [tap.astype(jnp.float32) for tap in load(filters)]

            def step(row: jax.Array, recent: list[jax.Array]) -> list[jax.Array]:
                taps = [*recent, plgpu.load(x.at[row, part], layout=layout, optimized=False)]
                total = sum(a.astype(jnp.float32) * b for a, b in zip(taps, weights, strict=True))
                out[row, part] = (total / (1 + jnp.exp(-total))).astype(out.dtype)
                for n, tap in enumerate(taps[1:]):
                    slots[targets[row], n, part] = tap
                return taps[1:]

            lax.fori_loop(first, first + lens[first], step, load(slots.at[sources[first]]))

        @pl.when(targets[first] >= len(states))
        def _() -> None:
            out[first, part] = plgpu.layout_cast(jnp.zeros(width, out.dtype), layout)

    out = plgpu.kernel(
        conv_step,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(batch, channels // width),
        grid_names=("row", "part"),
    )(x, filters, steps.sources, steps.targets, steps.run_lens(len(states)))
    return out, jax.freeze(slots)
