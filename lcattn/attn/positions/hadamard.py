"""Spreads a head's few large features over all of them, and leaves every product as it was."""

import jax
import jax.numpy as jnp
import numpy as np


def mix(x: jax.Array) -> jax.Array:
    """Multiplies x [..., D] by a Hadamard matrix with random signs, or by several side by side."""
    size = x.shape[-1] & -x.shape[-1]  # the largest power of two that divides D
    hadamard = np.eye(1)
    while len(hadamard) < size:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    signs = np.random.default_rng(0).choice([-1, 1], (x.shape[-1], 1))
    matrix = signs * np.kron(np.eye(x.shape[-1] // size), hadamard) * size**-0.5
    # In 16 bits the entries' size is off by about 1 in 10,000, and all are off alike.
    return jnp.matmul(x, jnp.asarray(matrix, x.dtype), precision="highest")
