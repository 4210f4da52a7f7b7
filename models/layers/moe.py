"""Mixture of experts (MoE): a router picks a few MLPs for each token. No token is ever dropped."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from lcattn.models.config import ModelConfig, formats_under
from lcattn.models.layers.grouped_matmul import ExpertTiles, ExpertTiling, apply_grouped
from lcattn.models.layers.linear import Linear, project, run_together, unwrapped
from lcattn.models.layers.mlp import MLP
from lcattn.models.names import MLP_MATRICES
from lcattn.models.quantization import quantized_matmul
from lcattn.models.sharding import Shards
from lcattn.models.variants import ExpertConfig
from lcattn.pallas_kernels.matmul import grouped_gemm
from lcattn.pallas_kernels.primitives.mma import Mma

_MAX_TILE = 512
_WEIGHTS_AT_ONCE = 2**26
"""Experts are gathered side by side until they hold this many weights."""


class Router(Linear):
    def __init__(self, config: ExpertConfig, shards: Shards, rngs: nnx.Rngs) -> None:
        super().__init__(
            (config.num_experts, shards.config.hidden_size), shards, rngs, quantizable=False
        )
        self.config = config
        bias = nnx.Param(jnp.zeros(config.num_experts, jnp.float32), axes=(None,))
        self.e_score_correction_bias = bias if config.sigmoid_scores else None

    def choose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The experts of tokens x [N, hidden], and their float32 weights: both [N, top_k]."""
        config, logits = self.config, self.local(x, jnp.float32)
        merits = logits  # A softmax would keep their order.
        if self.e_score_correction_bias is not None:
            merits = jax.nn.sigmoid(logits) + self.e_score_correction_bias[...]
        if config.top_groups < config.num_groups:
            merits = self._in_best_groups(merits)
        _, experts = lax.top_k(lax.stop_gradient(merits), config.top_k)
        chosen = jnp.take_along_axis(logits, experts, axis=1, mode="promise_in_bounds")
        if config.sigmoid_scores:
            weights = jax.nn.sigmoid(chosen)
            if config.normalizes:
                weights /= weights.sum(1, keepdims=True) + 1e-20
        elif config.normalizes:
            weights = jax.nn.softmax(chosen)
        else:
            weights = jnp.exp(chosen - jax.nn.logsumexp(logits, axis=1, keepdims=True))
        return experts, weights * config.scale

    def _in_best_groups(self, merits: jax.Array) -> jax.Array:
        """DeepSeek-V2 ranks a group by its best expert, and V3 by its best two."""
        config = self.config
        groups = merits.reshape(
            len(merits), config.num_groups, merits.shape[1] // config.num_groups
        )
        best, _ = lax.top_k(groups, min(2 if config.sigmoid_scores else 1, groups.shape[2]))
        _, kept = lax.top_k(best.sum(2), config.top_groups)
        is_kept = (kept[:, :, None] == jnp.arange(config.num_groups)).any(1)
        return jnp.where(is_kept[..., None], groups, -jnp.inf).reshape(merits.shape)


class Experts(nnx.Module):
    """The experts' MLPs. Each matrix is a stack, with one for each expert."""

    def __init__(self, shards: Shards, path: str, rngs: nnx.Rngs) -> None:
        formats, hidden = formats_under(shards.config, path), shards.config.hidden_size
        linear = functools.partial(Linear, shards=shards, rngs=rngs)
        self.gate_proj = linear(("experts", "expert_mlp", hidden), format=formats.get("gate_proj"))
        self.up_proj = linear(("experts", "expert_mlp", hidden), format=formats.get("up_proj"))
        self.down_proj = linear(("experts", hidden, "expert_mlp"), format=formats.get("down_proj"))

    def of_one(self, x: jax.Array) -> jax.Array:
        """This device's part of the result, once the stacks are cut down to a single expert."""
        gate, up, down = self.matrices()
        return down.matmul(jax.nn.silu(gate.matmul(x)) * up.matmul(x))

    def of_tiles(self, x: jax.Array, tiles: ExpertTiles, *, mma: Mma) -> jax.Array:
        """The same by the kernel, for all the tiles of tokens x [N, hidden]."""
        gate, up, down = self.matrices()

        def operand(linear: Linear, x: jax.Array) -> Any:
            in_fp8 = quantized_matmul.rounds_tiles(mma, linear.stack(), tiles.sources.shape[1])
            return quantized_matmul.rounded(x) if in_fp8 else x

        def matmul(tokens: Any, linear: Any, up: Any = None) -> jax.Array:
            return grouped_gemm.multiply(
                mma, tokens, linear.stack(), tiles.owners, up=up and up.stack(), dtype=x.dtype
            )

        def in_tiles(linear: Linear) -> Any:
            """A token is rounded before it is copied for each of its experts."""
            # For int4, XLA would no longer reorder the features in the kernel that copies them.
            return tiles.of(operand(linear, x), in_words=linear.weight.dtype != jnp.int4)

        if run_together(gate, up) and mma.uses_wgmma:  # Others lack the registers for both.
            hidden = matmul(in_tiles(gate), gate, up)
        else:
            gates, ups = (matmul(in_tiles(linear), linear) for linear in (gate, up))
            hidden = jax.nn.silu(gates) * ups
        return matmul(operand(down, down.without_padding(hidden)), down)

    def matrices(self) -> list[Linear]:
        return [unwrapped(getattr(self, x), f"experts.{x}", Linear) for x in MLP_MATRICES]


class MoE(nnx.Module):
    def __init__(self, model: ModelConfig, *, rngs: nnx.Rngs, path: str = "") -> None:
        config = model.experts
        assert config is not None
        self.shards = shards = Shards(model)
        self.gate = Router(config, shards, rngs)
        self.experts = Experts(shards, f"{path}.experts", rngs)
        self.shared_experts = (
            MLP(model, rngs=rngs, path=f"{path}.shared_experts", width="shared_mlp")
            if config.shared_width
            else None
        )
        self.shared_expert_gate = (
            Linear((1, shards.config.hidden_size), shards, rngs, quantizable=False)
            if config.has_shared_gate
            else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = x.reshape(-1, x.shape[-1])
        return self.shards.on_each(MoE._local, self)(tokens).reshape(x.shape)

    def _local(self, x: jax.Array) -> jax.Array:
        shards = self.shards
        experts, weights = unwrapped(self.gate, "the router", Router).choose(x)
        if shards.splits_by_expert:
            experts -= shards.mine(shards.sources("experts")[:, 0])
        tiling, kernel = _tiling(shards, len(x)), None
        unwrapped(self.experts, "mlp.experts", Experts)
        mma, stacks = quantized_matmul.mma_for(x.dtype), self.experts.matrices()
        if mma and all(quantized_matmul.kernel_takes(linear.stack()) for linear in stacks):
            tiling = _tiling(shards, len(x), max_rows=grouped_gemm.MAX_TOKENS)
            kernel = functools.partial(Experts.of_tiles, mma=mma)
        routed = apply_grouped(Experts.of_one, self.experts, x, experts, weights, tiling, kernel)
        routed = shards.sum(routed)
        if self.shared_experts is None:
            return routed
        shared = self.shared_experts(x)
        if self.shared_expert_gate is not None:
            shared *= jax.nn.sigmoid(project(self.shared_expert_gate, x, shards))
        return routed + shared


def workspace_bytes(shards: Shards, num_tokens: int) -> int:
    """The temporaries of a mixture on one device; 0 for a model without one."""
    model, config = shards.config, shards.config.experts
    if config is None:
        return 0
    tiling, (_, width) = _tiling(shards, num_tokens), _local_sizes(shards)
    tiles = 2 * tiling.num_tiles * tiling.rows * model.hidden_size
    results = 3 * num_tokens * config.top_k * model.hidden_size  # in float32 too
    copies = 2 if model.weight_formats else 1
    gathered = 3 * tiling.at_once * width * (copies * model.hidden_size + tiling.rows)
    shared = 3 * num_tokens * shards.sources("shared_mlp").shape[1]
    return (tiles + results + gathered + shared) * np.dtype(model.dtype).itemsize


def _local_sizes(shards: Shards) -> tuple[int, int]:
    """The experts that a device holds, and their width there."""
    config = shards.config.experts
    assert config is not None
    if shards.splits_by_expert:
        return shards.sources("experts").shape[1], config.width
    return config.num_experts, shards.sources("expert_mlp").shape[1]


def _tiling(shards: Shards, num_tokens: int, max_rows: int = _MAX_TILE) -> ExpertTiling:
    config, (count, width) = shards.config.experts, _local_sizes(shards)
    assert config is not None
    at_once = max(1, _WEIGHTS_AT_ONCE // (3 * width * shards.config.hidden_size))
    usual_rows = num_tokens * config.top_k // config.num_experts
    return ExpertTiling.choose(
        num_tokens * min(config.top_k, count), count, usual_rows, at_once, max_rows
    )
