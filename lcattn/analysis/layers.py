"""Runs the dense model a layer at a time, and hands out each layer's attention to experiment on."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lcattn.attn.api import whole_inputs
from lcattn.attn.attend import Attended, attend
from lcattn.attn.backends.protocol import Backend
from lcattn.attn.context import QKV, AttentionOutput, LayerAttention, WholeSequences
from lcattn.attn.paged.spec import CacheSpec
from lcattn.attn.parallel.shard_map_rules import HEAD_AXIS, ArraySharding, per_shard
from lcattn.attn.patterns import Dense, Pattern
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.positions.dual_chunk import DualChunk
from lcattn.attn.positions.rope import Rope
from lcattn.checks import whole_number
from lcattn.engine.engine import Engine
from lcattn.engine.memory import prediction
from lcattn.engine.runner import programs
from lcattn.models.decoder import Decoder, without_layers
from lcattn.models.layers.decoder_layer import DecoderLayer, attention_of, run_layer
from lcattn.models.quantization import quantized_matmul
from lcattn.progress import progress_bar
from lcattn.shapes import bucket, round_up, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    """What a layer attends with. The tokens past `lens` [1] are padding."""

    qkv: QKV
    lens: jax.Array
    rope: Rope | None = static()
    dual_chunk: DualChunk | None = static()
    window: int | None = static()
    scale: float | None = static(default=None)
    backend: Backend = static()
    mesh: jax.sharding.Mesh = static()

    def as_in_model(self, pattern: Pattern) -> Pattern:
        return pattern.without_rope() if self.rope is None else pattern

    def for_pattern(
        self, qkv: QKV, lens: jax.Array, heads: jax.Array | None, pattern: Pattern
    ) -> AttentionInputs:
        inputs = whole_inputs(
            *qkv,
            None,
            lens,
            heads,
            rope=self.rope,
            dual_chunk=self.dual_chunk,
            causal=True,
            scale=self.scale or qkv[0].shape[-1] ** -0.5,
            backend=self.backend,
            window=pattern.limiting_window(self.window),
        )
        return dataclasses.replace(inputs, aligned=True)


class Measured(NamedTuple):
    """One entry for each head, and the time for all of them."""

    recall: np.ndarray
    density: np.ndarray
    error: np.ndarray
    seconds: float


class Layer:
    def __init__(self, number: int, inputs: Inputs) -> None:
        self.number, self.inputs = number, inputs

    @functools.cached_property
    def dense(self) -> tuple[Attended, float]:
        """Dense attention, and the seconds that it took."""
        return _timed(_attend, self.inputs, Dense())

    def measure(self, pattern: Pattern) -> Measured:
        sparse, seconds = _timed(_attend, self.inputs, self.inputs.as_in_model(pattern))
        found = _compare(self.dense[0], sparse, self.inputs.lens[0])
        recall, density, error = map(np.asarray, found)
        if not np.isfinite(recall + error).all():
            raise FloatingPointError(
                "the model's attention is not finite; check the weights, and if the dtype is "
                "float16, which can overflow, use bfloat16"
            )
        return Measured(recall, density, error, seconds)


def check(engine: Engine, length: int) -> None:
    """Raises ValueError unless `length` tokens suit the model, and fit in a single step."""
    engine.config.policy.check_length(
        length, f"a prompt of {length:,} tokens", engine.config.max_model_len
    )
    config = engine.config.policy.config
    if engine.config.num_stages > 1:
        raise ValueError("analysis runs on one stage; use tensor_parallel in place of a pipeline")
    if config.streams is not None:
        raise ValueError(
            "analysis holds a pattern to dense attention, and this model picks its own keys; use "
            "`lcattn eval` to measure it"
        )
    # q, its rotations and two outputs; k and v twice; the hidden states twice.
    heads = (
        8 if engine.config.policy.dual_chunk else 5
    ) * config.num_q_heads + 4 * config.num_kv_heads
    per_token = (heads * config.head_dim + 2 * config.hidden_size) * jnp.dtype(
        config.dtype
    ).itemsize
    free = prediction.usable(engine.planner.free_bytes())
    if length * per_token > free:
        raise ValueError(
            f"analyzing {length:,} tokens needs {prediction.gib(length * per_token)}, and "
            f"{prediction.gib(free)} is free; stay within {free // per_token:,} tokens"
        )


def walk(engine: Engine, prompt: np.ndarray, title: str) -> Iterator[Layer]:
    """Each layer that is not recurrent, fed by dense attention in the layers before it."""
    check(engine, len(prompt))
    if engine.config.cache_dtype is not None:
        warnings.warn(
            "analysis uses no cache, so its figures leave out the rounding of "
            "kv_cache_dtype='fp8'; `lcattn eval` measures that",
            stacklevel=2,
        )
    model, mesh = engine.checked_model(), engine.config.shards.mesh
    assert mesh is not None
    size = min(bucket(len(prompt)), engine.config.tuning.packed_step)
    tokens = np.pad(prompt, (0, round_up(len(prompt), size) - len(prompt)))
    x, lens = _embed(without_layers(model), tokens[None]), np.full(1, len(prompt), np.int32)
    for n, module in enumerate(
        progress_bar(engine.config.progress, list(model.layers), desc=title)
    ):
        with quantized_matmul.backend(engine.config.backend.name):
            if n not in attending(engine):
                x = _recur(module, x, size)
                continue
            attention, qkv = attention_of(module), _project(module, x)
        inputs = Inputs(
            qkv=qkv,
            lens=lens,  # type: ignore[arg-type]
            rope=attention.rope,
            dual_chunk=engine.config.policy.dual_chunk,
            window=attention.window,
            scale=attention.scale,
            backend=engine.config.backend,
            mesh=mesh,
        )
        yield (layer := Layer(n, inputs))
        with quantized_matmul.backend(engine.config.backend.name):
            x = _finish(module, x, layer.dense[0].out, size)


def attending(engine: Engine) -> list[int]:
    """The numbers of the layers that have keys to attend."""
    return [n for n, spec in enumerate(engine.config.layer_specs) if isinstance(spec, CacheSpec)]


def inputs_of(engine: Engine, prompt: np.ndarray, layer: int) -> Inputs:
    layer = check_layer("layer", layer, attending(engine))
    return next(x for x in walk(engine, prompt, "Layers") if x.number == layer).inputs


def check_layer(name: str, layer: Any, attending: Sequence[int]) -> int:
    if (layer := whole_number(name, layer, 0, attending[-1])) not in attending:
        raise ValueError(
            f"{name}={layer} is recurrent, and has no keys; use one of {list(attending)}"
        )
    return layer


def _timed(program: Any, *arguments: Any) -> tuple[Any, float]:
    """Leaves out compilation, and the work queued before."""
    compiled: Callable[..., Any] = program.lower(*arguments).compile()
    jax.block_until_ready(arguments)
    started = time.perf_counter()
    return jax.block_until_ready(compiled(*arguments)), time.perf_counter() - started


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Projections:
    """A context that reports q, k and v. The compiler drops the rest of the layer."""

    num_tokens = None

    def attend(
        self, qkv: QKV, cache: None, pattern: Pattern | None, layer: LayerAttention
    ) -> AttentionOutput:
        if layer.options.changes_scores:
            raise ValueError(
                "analysis measures plain scores, and this model's Attention changes them; use "
                "llm.evaluate to measure a pattern on it"
            )
        q, k, v = layer.expanded(qkv)
        return AttentionOutput(
            out=jnp.zeros((*q.shape[:3], v.shape[3]), q.dtype), report=(layer.scaled(q), k, v)
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Given:
    """A context whose attention has already been computed, for all heads."""

    out: jax.Array
    num_tokens = None

    def attend(
        self, qkv: QKV, cache: None, pattern: Pattern | None, layer: LayerAttention
    ) -> AttentionOutput:
        return AttentionOutput(self.out[:, :, layer.heads])


@programs.program
def _project(layer: DecoderLayer, x: jax.Array) -> QKV:
    """q, k and v in the model's own head order, whole on every device."""
    shards = attention_of(layer).shards

    def in_order(by_device: jax.Array, heads: np.ndarray) -> jax.Array:
        whole = jax.lax.with_sharding_constraint(by_device, shards.sharding())
        _, first_copies = np.unique(heads, return_index=True)
        return jnp.concatenate(list(whole), axis=2)[:, :, first_copies]

    if (report := run_layer(layer, x, None, _Projections()).report) is None:
        raise ValueError(f"{type(layer).__name__} skips its attention, so there is none to analyze")
    q, k, v = report
    return (
        in_order(q, shards.attention.computed),
        in_order(k, shards.attention.groups),
        in_order(v, shards.attention.groups),
    )


@functools.partial(programs.program, static_argnums=3, donate_argnums=1)
def _finish(layer: DecoderLayer, x: jax.Array, out: jax.Array, mlp_slice: int) -> jax.Array:
    return run_layer(layer, x, None, _Given(out), mlp_slice=mlp_slice).hidden


@functools.partial(programs.program, static_argnums=2, donate_argnums=1)
def _recur(layer: DecoderLayer, x: jax.Array, mlp_slice: int) -> jax.Array:
    return run_layer(layer, x, None, WholeSequences(None, None, "auto"), mlp_slice=mlp_slice).hidden


@programs.program
def _embed(model: Decoder, tokens: jax.Array) -> jax.Array:
    return model.embed(tokens).astype(model.config.dtype)


@programs.program
def _attend(inputs: Inputs, pattern: Pattern) -> Attended:
    def local(q: Any, k: Any, v: Any, lens: Any, heads: Any, pattern: Pattern) -> Attended:
        attended = attend(inputs.for_pattern((q, k, v), lens, heads, pattern), pattern)
        return attended._replace(counts=attended.counts[:, None])

    divides = inputs.qkv[0].shape[2] % inputs.mesh.size == 0
    sharded = ArraySharding(inputs.mesh, (), (HEAD_AXIS,) if divides else ())
    return per_shard(sharded, local, (*inputs.qkv, inputs.lens, None), pattern)


@jax.jit
def _compare(dense: Attended, sparse: Attended, length: jax.Array) -> tuple[jax.Array, ...]:
    def norm(x: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.square(x).sum((0, 1, 3)))

    real = jnp.arange(dense.lse.shape[1])[:, None] < length
    recall = jnp.exp(sparse.lse - dense.lse)[0].mean(0, where=real)
    exact = dense.out.astype(jnp.float32)
    error = norm(sparse.out - exact) / jnp.maximum(norm(exact), 1e-30)
    return recall, sparse.counts[0, 0, :, 0] / sparse.counts[0, 0, :, 1], error
