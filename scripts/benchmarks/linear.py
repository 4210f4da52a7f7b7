"""Times the product kernel against PyTorch's on one GPU: int4 weights at decode, and experts."""

import functools
from collections.abc import Iterator

import contenders
import jax
import jax.numpy as jnp
import numpy as np
import peers
import workloads
from spot_check import check_close
from timing import Row, compared, medians

from lcattn.models.layers import grouped_matmul
from lcattn.models.quantization import quantized_matmul
from lcattn.pallas_kernels.matmul import grouped_gemm
from lcattn.pallas_kernels.matmul.operands import Weights

OUTPUTS, INPUTS, GROUP_SIZE = 18944, 3584, 128
MATRICES, CHAIN = 8, 32  # Together they are several times the size of L2.


def multiply(x: jax.Array, weights: Weights, owners: jax.Array | None = None) -> jax.Array:
    machine = quantized_matmul.mma_for(x.dtype)
    assert machine is not None
    return grouped_gemm.multiply(machine, x, weights, owners).astype(x.dtype)


def int4() -> Iterator[Row]:
    """Each of our calls feeds the next, and the step between them is part of the time."""

    @jax.jit
    def draw(key: jax.Array) -> Weights:
        quantized = jax.random.randint(key, (1, OUTPUTS, INPUTS), -8, 8).astype(jnp.int4)
        scales = jax.random.uniform(key, (1, OUTPUTS, INPUTS // GROUP_SIZE), minval=1, maxval=2)
        return Weights(quantized, scales / 512)

    @jax.jit
    def chain(x: jax.Array, matrices: list[Weights]) -> jax.Array:
        for n in range(CHAIN):
            x = multiply(x, matrices[n % MATRICES])[..., :INPUTS]
        return x

    matrices = [draw(jax.random.key(n)) for n in range(MATRICES)]
    exact = matrices[0].quantized.astype(jnp.float32) * jnp.repeat(
        matrices[0].scales, GROUP_SIZE, 2
    )
    for rows in (1, 16):
        x = workloads.normal(0, (1, rows, INPUTS))
        peer = peers.int4_products(rows, (MATRICES, OUTPUTS, INPUTS), GROUP_SIZE, CHAIN)
        times = medians({"lcattn": lambda x=x: chain(x, matrices), "PyTorch": peer}, 15, 5)  # type: ignore[misc]
        want = jnp.einsum("nti,noi->nto", x.astype(jnp.float32), exact, precision="highest")
        error = check_close([jax.jit(multiply)(x, matrices[0])], [want])
        each = {name: seconds / CHAIN for name, seconds in times.items()}
        yield {"work": f"int4, {rows} x {INPUTS}", **compared(each, "PyTorch"), "error": error}


def experts() -> Iterator[Row]:
    """Each side gets the rows sorted as it takes them. Ours are padded, and that is timed."""
    sizes, inputs, outputs = workloads.expert_sizes(), 2048, 1536
    x = workloads.normal(0, (sizes.sum(), inputs))
    stack = workloads.normal(1, (len(sizes), outputs, inputs))
    tiling = grouped_matmul.ExpertTiling.choose(
        len(x), len(sizes), len(x), 1, grouped_gemm.MAX_TOKENS
    )
    groups = jnp.asarray(np.repeat(np.arange(len(sizes)), sizes))
    arrange = jax.jit(grouped_matmul.arrange, static_argnums=(1, 2))
    places, arranged = arrange(groups[:, None], len(sizes), tiling)
    tiles, owners = arranged.of(x), arranged.owners
    run = functools.partial(jax.jit(multiply), tiles, Weights(stack), owners)
    peer = peers.grouped_product(x, stack, sizes)
    times = medians({"lcattn": run, "PyTorch": peer.run}, 9, 20)
    yield {
        "work": "experts",
        **compared(times, "PyTorch"),
        "TFLOP/s": 2 * x.size * outputs / times["lcattn"] / 1e12,
        "error": check_close([run().reshape(-1, outputs)[places]], peer.outputs()),
    }


if __name__ == "__main__":
    contenders.main(__doc__, [int4, experts])
