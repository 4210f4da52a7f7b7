"""Linear layers, LoRA around them, and the vocabulary. Weights are [out, in], as in checkpoints."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from lcattn.attn.backends.xla.backward import with_gradient_of
from lcattn.attn.parallel.head_split import PADDING
from lcattn.models.config import formats_under
from lcattn.models.names import stays_exact
from lcattn.models.quantization import quantized_matmul
from lcattn.models.quantization.formats import WeightFormat
from lcattn.models.sharding import Groups, Shards
from lcattn.pallas_kernels.matmul.operands import Weights

type Size = str | int
"""The logical axis of a size that is split over the devices, or a size that is not."""

_QUANTIZED_STD = 2
"""The standard deviation of a random matrix's quantized values."""


class Scaling(nnx.Module):
    """Turns one device's quantized values [rows, columns] into float32 weights."""

    def __init__(
        self,
        format: WeightFormat,
        shape: tuple[int, ...],
        axes: tuple[str | None, ...],
        shards: Shards,
    ) -> None:
        (*stack, num_rows, num_columns), (*stack_axes, row_axis, column_axis) = shape, axes
        num_columns_in_all = num_columns if column_axis is None else shards.whole_size(column_axis)
        num_groups, group_axis = format.num_groups(num_columns_in_all), None
        # With an order any column may be in any group, so every device has all of the groups.
        if column_axis is not None and not format.has_order:
            group_axis = Groups(column_axis, format.group_size or num_columns_in_all)
            num_groups = shards.sources(group_axis).size
        self.group_size = None if column_axis else format.group_size

        def for_each_group(value: float, dtype: DTypeLike) -> nnx.Param:
            table = jnp.full((*stack, num_rows, num_groups), value, dtype)
            return nnx.Param(table, axes=(*stack_axes, row_axis, group_axis))

        self.scales = for_each_group(num_columns**-0.5 / _QUANTIZED_STD, jnp.float32)
        self.zeros = for_each_group(0, jnp.int8) if format.has_zeros else None
        groups = jnp.tile(jnp.arange(num_columns, dtype=jnp.int32) % num_groups, (*stack, 1))
        self.groups = (
            nnx.Param(groups, axes=(*stack_axes, column_axis)) if format.has_order else None
        )
        # Where a device has all of the columns, it holds them sorted by group, for the kernel.
        # `order` is then the input of each, and `groups` still goes by input.
        is_whole = column_axis is None or shards.count == 1
        is_sorted = format.has_order and is_whole and num_columns % (format.group_size or 1) == 0
        order = jnp.argsort(groups, axis=-1) if is_sorted else None
        self.order = None if order is None else nnx.Param(order, axes=(*stack_axes, column_axis))

    def __call__(self, quantized: jax.Array) -> jax.Array:
        def by_column(table: jax.Array) -> jax.Array:
            if self.groups is not None and self.order is None:
                return jnp.take(table, self.groups[...], axis=1, mode="clip")
            repeats = self.group_size or quantized.shape[1] // table.shape[1]
            return jnp.repeat(table, repeats, axis=1)[:, : quantized.shape[1]]

        weights = quantized.astype(jnp.float32)
        if self.zeros is not None:
            weights -= by_column(self.zeros[...])
        return weights * by_column(self.scales[...])


class Linear(nnx.Module):
    """`x @ weight.T + bias`, with the weight split over the devices.

    `sizes` are the rows and the columns, after any number of matrices in a stack. At most one is
    split. With this layout a decode step reads each weight row in order. A quantized `weight` holds
    the quantized values.
    """

    def __init__(
        self,
        sizes: tuple[Size, ...],
        shards: Shards,
        rngs: nnx.Rngs,
        format: WeightFormat | None = None,
        *,
        bias: bool = False,
        quantizable: bool = True,
    ) -> None:
        dtype, self.sizes, self.format, self.quantizable = (
            shards.config.dtype,
            sizes,
            format,
            quantizable,
        )
        sizes = tuple(
            shards.whole_size(x) if isinstance(x, str) and not shards.splits(x) else x
            for x in sizes
        )
        shape = tuple(shards.sources(x).size if isinstance(x, str) else x for x in sizes)
        axes = tuple(x if isinstance(x, str) else None for x in sizes)
        self.shards = shards
        self.row_axis, self.column_axis = axes[-2:]
        matrix = _random_matrix(rngs.params(), shape, dtype)
        self.scaling = None if format is None else Scaling(format, shape, axes, shards)
        matrix = matrix if format is None else _quantized(matrix, format)
        # The number of devices goes with the weight, since `nnx.update` may take it elsewhere.
        self.weight = nnx.Param(matrix, axes=axes, devices=shards.count)
        self.bias = nnx.Param(jnp.zeros(shape[0], dtype), axes=axes[:1]) if bias else None

    @property
    def in_features(self) -> int:
        """In the whole model, however it is split."""
        return self._whole_size(self.sizes[-1])

    @property
    def out_features(self) -> int:
        return self._whole_size(self.sizes[-2])

    def __call__(self, x: jax.Array) -> jax.Array:
        """From all `in_features` to all `out_features`, in their own order, however it is split."""
        return self.shards.on_each(Linear._of_whole, self)(x)

    def local(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        """Within `Shards.on_each`, from this device's share of x to its share of the result."""
        y = self.matmul(x, dtype)
        y = y if self.column_axis is None else self.shards.sum(y)
        return y if self.bias is None else y + self.bias[...]

    def matmul(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        """This device's matmul alone, with no sum over devices and no bias."""
        x, plain = self.without_padding(x), functools.partial(Linear._dequantized, dtype=dtype)
        if (fast := self.quick_matmul(x, dtype)) is None:
            return plain(self, x)
        return with_gradient_of(plain, lambda self, x: fast(x, self), self, x)

    def quick_matmul(self, x: jax.Array, dtype: DTypeLike | None) -> Callable[..., Any] | None:
        """If there is one, a function of x and this matrix that does not dequantize all of it.

        Given a second matrix like this one, it gives SwiGLU's result.
        """
        # A stack that was cut down to one expert comes here only where the kernel does not serve.
        is_single = self.scaling is not None and len(self.sizes) == 2
        mma = quantized_matmul.mma_for(x.dtype) if is_single else None
        count = math.prod(x.shape[:-1])
        fast = mma and quantized_matmul.choose(
            mma, self.stack(), count, dtype or x.dtype, is_qkv=self.sizes[0] == "qkv"
        )
        if fast is None:
            return None

        def quickly(x: jax.Array, *matrices: Linear) -> jax.Array:
            y = fast(x.reshape(count, -1), *(matrix.stack() for matrix in matrices))
            return y.reshape(*x.shape[:-1], -1)

        return quickly

    def without_padding(self, x: jax.Array) -> jax.Array:
        """Zeroes the inputs that pad this device's share, since a stored 0 need not weigh 0."""
        if self.scaling is None or self.column_axis is None:
            return x
        is_real = self.shards.sources(self.column_axis) != PADDING
        return x if is_real.all() else jnp.where(self.shards.mine(is_real), x, 0)

    def stack(self) -> Weights | None:
        """The weights for the kernel, unless their groups are out of order or of several sizes."""
        weights, scaling = Weights(self.weight[...]), self.scaling
        if scaling is not None:
            is_scattered = scaling.groups is not None and scaling.order is None
            if is_scattered or self.weight.shape[-1] % (scaling.group_size or 1):
                return None
            zeros, order = (None if x is None else x[...] for x in (scaling.zeros, scaling.order))
            weights = weights._replace(scales=scaling.scales[...], zeros=zeros, order=order)
        return weights if self.weight.ndim == 3 else jax.tree.map(lambda x: x[None], weights)

    def matrix(self, dtype: DTypeLike) -> jax.Array:
        """The weights, dequantized to `dtype` if they are quantized."""
        weight, order = self._as_held(dtype)
        return weight if order is None else weight[:, jnp.argsort(order)]

    def _as_held(self, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
        """The same with the columns as they lie, and the input of each if they are sorted."""
        if (scaling := self.scaling) is None:
            return self.weight[...], None
        order = None if scaling.order is None else scaling.order[...]
        return scaling(self.weight[...]).astype(dtype), order

    def _of_whole(self, x: jax.Array) -> jax.Array:
        shards = self.shards
        if shards.count > 1 and self.column_axis is not None:
            x = shards.share_of(x, self.column_axis, x.ndim - 1)
        y = self.local(x)
        return shards.whole_of(y, self.row_axis) if shards.count > 1 and self.row_axis else y

    def _dequantized(self, x: jax.Array, dtype: DTypeLike | None) -> jax.Array:
        # Without HIGHEST, a GPU rounds float32 operands to TF32.
        precision = "highest" if x.dtype == jnp.float32 else None
        weight, order = self._as_held(x.dtype)
        x = x if order is None else x[..., order]
        return jnp.einsum(
            "...i,oi->...o", x, weight, precision=precision, preferred_element_type=dtype
        )

    def _whole_size(self, size: Size) -> int:
        return self.shards.whole_size(size) if isinstance(size, str) else size


def unwrapped[M](module: Any, name: str, kind: type[M]) -> M:
    """For a matrix that is read, and not just called."""
    if type(module) is not kind:
        raise ValueError(
            f"{name} is wrapped in {type(module).__name__}, and cannot be; leave it as it is, and "
            "wrap the layer's other projections"
        )
    return module


def project(
    module: Any, x: jax.Array, shards: Shards, rows: str | None = None, columns: str | None = None
) -> jax.Array:
    """`Linear.local`, for whatever stands in the place of a matrix with those logical axes.

    A user's module is written for the whole model, and so gets and gives all features.
    """
    if type(module) is Linear:
        return module.local(x)
    if type(module) is nnx.LoRA and type(module.base_module) is Linear:
        return _with_lora(module, x)
    if shards.count > 1 and columns:
        x = shards.whole_of(x, columns)
    y = module(x).astype(x.dtype)
    return shards.share_of(y, rows, y.ndim - 1) if shards.count > 1 and rows else y


def swiglu(gate: Any, up: Any, x: jax.Array, shards: Shards, rows: str) -> jax.Array:
    """`silu(gate(x)) * up(x)`, as `project` gives them. Where it can, one kernel does it all."""

    def apart(gate: Any, up: Any, x: jax.Array) -> jax.Array:
        return jax.nn.silu(project(gate, x, shards, rows)) * project(up, x, shards, rows)

    if not run_together(gate, up) or (fast := gate.quick_matmul(x, None)) is None:
        return apart(gate, up, x)
    return with_gradient_of(apart, lambda gate, up, x: fast(x, gate, up), gate, up, x)


def run_together(gate: Any, up: Any) -> bool:
    if not all(type(x) is Linear and x.bias is None for x in (gate, up)):
        return False
    return gate.format == up.format and not (gate.format and gate.format.has_order)


def _with_lora(module: nnx.LoRA, x: jax.Array) -> jax.Array:
    """Its matrices are whole on every device, which takes its share of them and not of x."""
    linear, a, b = wrapped_linear(module), module.lora_a[...], module.lora_b[...]
    shards = linear.shards
    if shards.count > 1 and linear.column_axis is not None:
        a = shards.share_of(a, linear.column_axis, 0)
    if shards.count > 1 and linear.row_axis is not None:
        b = shards.share_of(b, linear.row_axis, 1)
    inputs, a, b = module.promote_dtype((x, a, b), dtype=module.dtype)
    update = inputs @ a @ b
    return linear.local(x) + (shards.sum(update) if linear.column_axis else update).astype(x.dtype)


def wrapped_linear(adapter: nnx.LoRA) -> Linear:
    linear = adapter.base_module
    if type(linear) is not Linear:
        raise ValueError(
            f"a LoRA's base_module is {type(linear).__name__}; wrap one of a layer's "
            "projections, such as qkv_proj or down_proj, once"
        )
    sizes = adapter.lora_a.shape[0], adapter.lora_b.shape[1]
    if sizes != (linear.in_features, linear.out_features):
        raise ValueError(
            f"a LoRA from {sizes[0]} to {sizes[1]} features wraps a matrix from "
            f"{linear.in_features} to {linear.out_features}; use its in_features and out_features"
        )
    return linear


@jax.jit(static_argnums=(1, 2))
def _random_matrix(key: jax.Array, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return (jax.random.normal(key, shape) * shape[-1] ** -0.5).astype(dtype)


def _quantized(matrix: jax.Array, format: WeightFormat) -> jax.Array:
    quantized = jnp.round(matrix * matrix.shape[-1] ** 0.5 * _QUANTIZED_STD)
    return jnp.clip(quantized, -7, 7).astype(format.dtype)


class Vocabulary(Linear):
    """A row for each token, to look up or to score against."""

    def __init__(self, shards: Shards, rngs: nnx.Rngs, format: WeightFormat | None = None) -> None:
        super().__init__(
            ("vocab", shards.config.hidden_size), shards, rngs, format, quantizable=False
        )

    def embed(self, tokens: jax.Array) -> jax.Array:
        """The rows of `tokens`; NaN for an id outside the vocabulary."""
        known = (tokens >= 0) & (tokens < self.shards.config.vocab_size)
        return jnp.where(
            known[..., None], self.shards.on_each(Vocabulary._embed, self)(tokens), jnp.nan
        )

    def logits(self, x: jax.Array) -> jax.Array:
        """Float32 logits [..., vocab]."""
        return self.shards.on_each(Vocabulary._logits, self)(x)[..., : self.out_features]

    def _embed(self, tokens: jax.Array) -> jax.Array:
        table = self.weight[...]
        rows = tokens - self.shards.mine(np.arange(self.shards.count) * len(table))
        found = table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return self.shards.sum(found)

    def _logits(self, x: jax.Array) -> jax.Array:
        if x.shape[:-1] == (1,) and x.dtype != jnp.float32:
            # For a single row XLA would first copy the whole table to float32.
            twice = jax.lax.optimization_barrier(jnp.tile(x, (2, 1)))
            scores = jax.lax.optimization_barrier(self.local(twice, jnp.float32))[:1]
        else:
            scores = self.local(x, jnp.float32)
        return self.shards.join(scores, x.ndim - 1)


def matrices_under(path: str, shards: Shards, rngs: nnx.Rngs) -> Callable[..., Linear]:
    """Builds the matrices of the module at `path` by name and sizes, as the config has them."""
    formats = formats_under(shards.config, path)

    def linear(name: str, *sizes: Size, bias: bool = False) -> Linear:
        quantizable = not stays_exact(name)
        return Linear(sizes, shards, rngs, formats.get(name), bias=bias, quantizable=quantizable)

    return linear
