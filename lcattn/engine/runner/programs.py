"""The programs of a step: embed, run the layers, and sample or score.

Each takes its static settings first, and weights as flat lists.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import PyTreeDef

from lcattn.attn.paged.metadata import AttentionMetadata
from lcattn.attn.paged.spec import PAGE_SIZE, LayerCache
from lcattn.attn.parallel.context_parallel import CONTEXT_AXIS
from lcattn.attn.parallel.shard_map_rules import on_mesh
from lcattn.attn.patterns import Dense, Pattern
from lcattn.attn.recurrent.delta_net import State
from lcattn.engine.request import BROKEN, Scores
from lcattn.engine.sampling import constraints, penalties, sampler
from lcattn.engine.sampling.penalties import PenaltyTables
from lcattn.engine.sampling.sampler import Needs
from lcattn.models.decoder import SCORE_SLICE
from lcattn.models.layers.decoder_layer import DecoderLayer, LayerOutput, attention_of, run_layer
from lcattn.models.sharding import Shards, spec
from lcattn.shapes import UNBOUNDED, bucket, pad_axis, static

_LARGE_TABLE = 2**13


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle:
    """Arrays of 32-bit numbers, end to end."""

    words: Any
    structure: PyTreeDef = static()
    shapes: tuple[tuple[tuple[int, ...], np.dtype], ...] = static()

    @classmethod
    def of(cls, tree: Any, *, has_repeats: bool = False) -> "Bundle":
        """With `has_repeats`, a large table sends each run of equal rows once."""
        arrays, structure = jax.tree.flatten(tree)
        if has_repeats:
            tables = [_Runs.of(x) if x.ndim == 2 and x.size > _LARGE_TABLE else x for x in arrays]
            arrays, structure = jax.tree.flatten(jax.tree.unflatten(structure, tables))
        words = np.concatenate([array.ravel().view(np.int32) for array in arrays])
        return cls(words, structure, tuple((array.shape, array.dtype) for array in arrays))

    def open(self) -> Any:
        """The tree again, inside a compiled program."""
        arrays, start = [], 0
        for shape, dtype in self.shapes:
            words = self.words[start : start + math.prod(shape)]
            arrays.append(lax.bitcast_convert_type(words, dtype).reshape(shape))
            start += len(words)
        return jax.tree.map(
            lambda x: x.rows[x.places] if isinstance(x, _Runs) else x,
            jax.tree.unflatten(self.structure, arrays),
            is_leaf=lambda x: isinstance(x, _Runs),
        )


class _Runs(NamedTuple):
    rows: Any
    places: Any

    @classmethod
    def of(cls, table: np.ndarray) -> "_Runs":
        is_new = np.append(True, (table[1:] != table[:-1]).any(1))
        firsts = np.flatnonzero(is_new)
        return cls(
            table[np.resize(firsts, bucket(len(firsts), 2))], is_new.cumsum(dtype=np.int32) - 1
        )


type Weights = list[jax.Array]
type Stacks = tuple[tuple[int, ...], ...]
"""The first few of some weights are stacks, and these are the numbers of the leaves in each."""

# XLA would time several algorithms for each matmul and keep the fastest, so two processes could
# round differently. cuBLAS's own choice depends on the shapes alone.
_FIXED_ALGORITHMS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# XLA would join the weights of matmuls that share an input, and copy them at every step to do so.
_OPTIONS = _FIXED_ALGORITHMS | {"xla_gpu_dot_merger_threshold_mb": 0}
# Decode's kernels are too short to fill the card, so those that are independent run side by side.
_SIDE_BY_SIDE = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}

ASYNC_DISPATCH_VARIABLE = "PJRT_GPU_ENABLE_ASYNC_DISPATCH"
"""If it is 1 when JAX starts, a thread of XLA's launches each program while Python goes on."""

SPLIT_TOKENS = jax.P(None, CONTEXT_AXIS)
"""How hidden states [1, tokens, hidden] lie, in a step whose tokens the devices share."""

program = functools.partial(jax.jit, compiler_options=_OPTIONS)


class StepTokens(NamedTuple):
    ids: Any  # [1, tokens], or [rows, 1] for decode alone
    sample_rows: Any  # likewise: where the step before sampled each; -1 for one in `ids`

    def known(self, last_sampled: jax.Array) -> jax.Array:
        return jnp.where(self.sample_rows < 0, self.ids, last_sampled[self.sample_rows])


type Embedded = tuple[jax.Array | None, tuple[AttentionMetadata, ...]]


@program(static_argnums=0, donate_argnums=4, keep_unused=True)
def embed(
    structure: PyTreeDef,
    weights: Weights,
    inputs: Bundle,
    last_sampled: jax.Array,
    reused: Embedded | None,
) -> Embedded:
    """Opens a step's tokens and metadata for the layers.

    The results take the buffers of `reused`. A CUDA graph must be recorded again whenever an
    address changes, and that takes the host as long as a decode step takes the device.
    """
    tokens, metadata = inputs.open()
    model = jax.tree.unflatten(structure, weights)
    if not model.shards.is_first:  # The stage before sends the hidden states.
        return None, metadata
    x = model.embed(tokens.known(last_sampled)).astype(model.config.dtype)
    if metadata[0].splits_tokens:
        x = lax.with_sharding_constraint(x, SPLIT_TOKENS)
    return x, metadata


class Layers(NamedTuple):
    structure: PyTreeDef  # of a list of layers
    groups: tuple[int, ...]  # whose metadata each takes
    mlp_slice: int | None
    only_writes: bool = False  # If so, all but the caches is left out when it is compiled.
    stacks: Stacks = ()

    def unflatten(self, weights: Weights) -> list[DecoderLayer]:
        stacks, others = weights[: len(self.stacks)], iter(weights[len(self.stacks) :])
        stacked = dict(zip(itertools.chain(*self.stacks), itertools.chain(*stacks), strict=True))
        numbers = range(self.structure.num_leaves)
        leaves = [stacked[n] if n in stacked else next(others) for n in numbers]
        return jax.tree.unflatten(self.structure, leaves)


class Patterns(NamedTuple):
    prefill: Pattern | None  # A program with prefill rows has one layer.
    decode: list[Pattern]  # for each layer


def run_layers(
    static: Layers,
    weights: Weights,
    x: jax.Array,
    caches: Sequence[LayerCache],
    metadata: Sequence[AttentionMetadata],
    patterns: Patterns,
    counts: jax.Array | None,
    ngram_rows: Mapping[int, jax.Array] | None = None,
) -> tuple[jax.Array, list[LayerCache], jax.Array | None]:
    """Runs some consecutive layers, and adds their prefill rows' counts to [devices, B, n].

    `ngram_rows` has the embeddings of those that take them, by their places among these layers.
    """
    new_caches, run = [], _layer_on_own_tokens if metadata[0].splits_tokens else _layer
    layers, given = static.unflatten(weights), x
    for n, (layer, group, cache) in enumerate(zip(layers, static.groups, caches, strict=True)):
        rows = (ngram_rows or {}).get(n)
        own = dataclasses.replace(metadata[group], decode_pattern=patterns.decode[n])
        x, cache, counted = run(layer, x, cache, own, patterns.prefill, static.mlp_slice, rows)
        new_caches.append(cache)
        counts = counts if counts is None or counted is None else counts + counted
    return given if static.only_writes else x, new_caches, counts


def _layer_on_own_tokens(
    layer: DecoderLayer,
    x: jax.Array,
    cache: LayerCache,
    metadata: AttentionMetadata,
    pattern: Pattern | None,
    mlp_slice: int | None,
    ngram_rows: jax.Array | None,
) -> LayerOutput:
    """Runs the whole layer on each device, whose tokens meet the others' only in attention."""
    shards = attention_of(layer).shards
    specs: Any = (SPLIT_TOKENS, shards.cache_partition, spec("devices"))

    def run(layer: DecoderLayer, ngram_rows: jax.Array | None, *arguments: Any) -> LayerOutput:
        x, cache, metadata, pattern = arguments
        return run_layer(layer, x, cache, metadata, pattern, mlp_slice, ngram_rows)

    local = shards.on_each(
        run, layer, (SPLIT_TOKENS, *specs[:2], spec(), spec()), LayerOutput(*specs)
    )
    return local(ngram_rows, x, cache, metadata, pattern)


_layer = jax.jit(run_layer, static_argnums=5)  # Layers alike are traced once.
prefill_layers = program(run_layers, static_argnums=0, donate_argnums=(2, 3))
decode_layers = jax.jit(
    run_layers,
    static_argnums=0,
    donate_argnums=(2, 3),
    compiler_options=_OPTIONS | _SIDE_BY_SIDE,
)


class HeadStep(NamedTuple):
    structures: tuple[PyTreeDef, PyTreeDef]  # of the head, and of the decoder without its layers
    group: int
    only_writes: bool  # as for `Layers`


@program(static_argnums=0, donate_argnums=3)
def run_head(
    static: HeadStep,
    weights: tuple[Weights, Weights],
    hidden: jax.Array,
    cache: LayerCache,
    inputs: Bundle,
    last_sampled: jax.Array,
) -> tuple[jax.Array | None, LayerCache]:
    """The prediction head, on hidden states and the token after each."""
    (head, model), (tokens, metadata) = (
        map(jax.tree.unflatten, static.structures, weights),
        inputs.open(),
    )
    x = head.inputs(model, hidden, tokens.known(last_sampled)).astype(hidden.dtype)
    arrays, structure = jax.tree.flatten(list(head.layers))
    layers = Layers(structure, (static.group,), None)
    patterns = Patterns(Dense(), [metadata[0].decode_pattern.for_layer(0)])
    x, (cache,), _ = run_layers(layers, arrays, x, [cache], metadata, patterns, None)
    return None if static.only_writes else x, cache


@program(static_argnums=0)
def gather_hidden(_: None, x: jax.Array, tokens: jax.Array) -> jax.Array:
    """The hidden states [n, 1, hidden] of some of a step's tokens."""
    return lax.with_sharding_constraint(x.reshape(-1, 1, x.shape[-1])[tokens], jax.P())


class Sampler(NamedTuple):
    structure: PyTreeDef  # of the decoder without its layers
    needs: Needs
    max_running: int


class Sampled(NamedTuple):
    tokens: jax.Array  # [max_running], so that the next step takes them in one shape
    logprobs: tuple[jax.Array, ...]  # if asked: the tokens' own, the top ones, and the top ids


@program(static_argnums=0, donate_argnums=4)
def next_tokens(
    static: Sampler,
    weights: Weights,
    hidden: jax.Array,
    settings: Bundle,
    tables: PenaltyTables | None,
    allowed: jax.Array | None = None,
) -> tuple[Sampled, PenaltyTables | None]:
    """Samples from hidden states [B, 1, hidden], with the rows' sampling and penalty metadata."""
    metadata, penalty_metadata = settings.open()
    adjusted = logits = jax.tree.unflatten(static.structure, weights).logits(hidden[:, 0])
    if tables is not None:
        adjusted = penalties.penalize(adjusted, tables, penalty_metadata)
    if allowed is not None:
        adjusted = constraints.constrain(adjusted, allowed)
    tokens = sampler.sample(adjusted, metadata, static.needs)
    if tables is not None:
        tables = penalties.count(tables, penalty_metadata, tokens)
    logprobs: tuple[jax.Array, ...] = ()
    if static.needs.top_logprobs:
        lse = jax.nn.logsumexp(logits, axis=1)
        top, top_ids = sampler.largest(logits, static.needs.top_logprobs)
        logprobs = (logits[jnp.arange(len(logits)), tokens] - lse, top - lse[:, None], top_ids)
    tokens = jnp.where(jnp.isfinite(logits).all(-1), tokens, BROKEN)
    return Sampled(pad_axis(tokens, 0, static.max_running), logprobs), tables


class Scorer(NamedTuple):
    structure: PyTreeDef  # of the decoder without its layers
    num_top: int


@program(static_argnums=0)
def score(static: Scorer, weights: Weights, hidden: jax.Array, targets: jax.Array) -> Scores:
    """The scores of `targets` [n] after hidden [n, 1, hidden]."""
    model = jax.tree.unflatten(static.structure, weights)

    def of_slice(pair: tuple[jax.Array, jax.Array]) -> Scores:
        logits = model.logits(pair[0])
        chosen, lse = logits[jnp.arange(len(logits)), pair[1]], jax.nn.logsumexp(logits, axis=1)
        top, top_ids = logits[:, :0], jnp.zeros((len(logits), 0), jnp.int32)
        if static.num_top:
            top, top_ids = sampler.largest(logits, static.num_top)
        return Scores(chosen - lse, chosen == logits.max(1), top - lse[:, None], top_ids)

    sliced = targets.reshape(-1, min(len(targets), SCORE_SLICE))
    scores = lax.map(of_slice, (hidden.reshape(*sliced.shape, -1), sliced))
    return Scores(*(x.reshape(len(targets), *x.shape[2:]) for x in scores))


@program(static_argnums=0, donate_argnums=1)
def copy_pages(
    shards: Shards, cache: LayerCache, sources: jax.Array, targets: jax.Array
) -> LayerCache:
    """Pages go by the pool's numbers, and stay on their device. Padding has no valid target."""

    def local(slots: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
        if (count := shards.context_count) > 1:
            is_here = targets % count == lax.axis_index(CONTEXT_AXIS)
            sources, targets = sources // count, jnp.where(is_here, targets // count, UNBOUNDED)
        pages = slots.reshape(len(cache.k) // PAGE_SIZE, -1, *slots.shape[1:])
        copied = lax.optimization_barrier(pages[sources])  # Fused, XLA would copy the whole cache.
        return pages.at[targets].set(copied, mode="drop").reshape(slots.shape)

    assert shards.mesh is not None
    copy = on_mesh(
        shards.mesh, local, (shards.cache_partition, jax.P(), jax.P()), shards.cache_partition
    )
    return jax.tree.map(lambda slots: copy(slots, sources, targets), cache)


@program(static_argnums=0, donate_argnums=1)
def copy_states(
    shards: Shards, cache: list[State], sources: jax.Array, targets: jax.Array
) -> list[State]:
    def copy(slots: jax.Array) -> jax.Array:
        slots = slots.at[targets].set(lax.optimization_barrier(slots[sources]), mode="drop")
        return lax.with_sharding_constraint(slots, shards.cache_partition)

    return jax.tree.map(copy, cache)


@program(static_argnums=0)
def stack(_: None, groups: Sequence[Weights]) -> Weights:
    return [jnp.stack(arrays) for arrays in groups]


@program(static_argnums=0)
def zeros(shapes: Any) -> Any:
    """Arrays with the shapes, types and shardings of a tree's leaves."""

    def like(shape: jax.ShapeDtypeStruct) -> jax.Array:
        return lax.with_sharding_constraint(jnp.zeros(shape.shape, shape.dtype), shape.sharding)

    return jax.tree.map(like, shapes)


@program(static_argnums=0, donate_argnums=1)
def overwrite(_: None, arrays: Any, rows: Any, first: jax.Array) -> Any:
    """A tree of arrays, each with `rows` in place of its own from row `first` on."""
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_slice_in_dim(x, new, first, 0), arrays, rows
    )
