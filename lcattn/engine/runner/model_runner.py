"""The model runner: holds the cache, and runs scheduled batches. It never changes a request."""

import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from lcattn.attn.paged.draft_attention import CHOSEN_BLOCKS
from lcattn.attn.paged.spec import CacheSpec
from lcattn.attn.patterns import Dense, ModelPattern
from lcattn.attn.planning.planner import NUM_COUNTS
from lcattn.engine.frontend.params import Sampling
from lcattn.engine.memory.prediction import MemoryPlan
from lcattn.engine.request import Request
from lcattn.engine.runner import cascade, programs, step_inputs, weights
from lcattn.engine.runner.compiler import Compiler
from lcattn.engine.runner.link import Link
from lcattn.engine.runner.pending import PendingOutput
from lcattn.engine.runner.programs import Bundle
from lcattn.engine.runner.step_inputs import ForwardInputs, SampleInputs
from lcattn.engine.runner.weights import Block, Flat
from lcattn.engine.sampling import constraints
from lcattn.engine.sampling.penalties import PenaltyTables
from lcattn.engine.sampling.sampler import top_bucket
from lcattn.engine.scheduler.batch import RunningRequest, Scheduled, ScheduledBatch
from lcattn.engine.scheduler.prefill_plan import PrefillPlan
from lcattn.engine.scheduler.token_budget import TokenBudget, row_bucket, with_key_splits
from lcattn.models.config import residual_size
from lcattn.models.decoder import Decoder, without_layers
from lcattn.models.ngram_table import NgramTable
from lcattn.models.prediction_head import PredictionHead

_MAX_REMEMBERED_STEPS = 256


@dataclasses.dataclass
class _Forward:
    """The programs of one shape of step, and the pattern that each block of layers gets."""

    embed: Future[Compiled]
    blocks: list[Future[Compiled]]
    patterns: list[programs.Patterns]
    buffers: Any  # for decode, the arrays that `embed` writes again at each step
    ngram_rows: dict[NgramTable, jax.Array] = dataclasses.field(default_factory=dict)  # likewise


class ModelRunner:
    """A step with chunks runs one compiled layer again and again, so depth costs no compilation.

    Decode alone is too quick for that many dispatches, and runs blocks of layers. On a GPU each
    block has a copy of the program, so that its CUDA graph always sees the same addresses.
    """

    def __init__(
        self,
        model: Decoder,
        head: PredictionHead | None,
        memory: MemoryPlan,
        before: Link | None = None,
        after: Link | None = None,
    ) -> None:
        """`model` may be one stage of a pipeline, with links to those `before` and `after` it."""
        self.memory, self._head, self.shards = memory, head, model.shards
        self._before, self._after = before, after
        self.cache: list[Any] = []  # for each layer and then any head, a tree of arrays
        self._replicated = self.shards.sharding()
        assert self.shards.mesh is not None
        config = memory.config
        self.compiler = Compiler(self.shards.mesh, config.backend.name, config.progress)
        # Each layer's group of pages; None for a recurrent layer.
        numbers: dict[Any, int] = {spec: n for n, spec in enumerate(config.cache_groups)}
        self._groups = tuple(map(numbers.get, config.specs_of(self.shards)))
        self._forwards: dict[Hashable, _Forward] = {}
        self._copies_decode = memory.config.on_gpu and jax.process_count() == 1
        # Simulated devices share a few threads, and deadlock with many collectives queued.
        self._is_simulated = not memory.config.on_gpu and self.shards.num_devices > 1
        self._expected: Sequence[Request] = ()
        self.read_weights(model)
        self.allocate(memory, keep=False)

    def read_weights(self, model: Decoder) -> None:
        """Takes the model as it stands now."""
        layers = [model.layers[n] for n in self.shards.held_layers]
        self._ends, ngrams = Flat.of(without_layers(model)), model.config.ngrams
        self._tables = dict(zip(ngrams.layers if ngrams else (), model.ngram_tables, strict=True))
        self._prefill_blocks = weights.prefill_blocks(layers)
        tuning = self.memory.config.tuning
        self._decode_blocks = weights.decode_blocks(layers, tuning, self.compiler)
        self._forwards = {}
        if self._head is not None:
            self._of_head = Flat.of(self._head), Flat.of(self._head.ends(without_layers(model)))

    def allocate(self, memory: MemoryPlan, *, keep: bool) -> None:
        """Gives the cache the size of `memory`, with all that it holds if `keep`."""
        old, self.cache, self.memory = (self.cache if keep else []), [], memory
        config, sharding = (
            memory.config,
            self._replicated.update(spec=self.shards.cache_partition),
        )
        for spec, group in zip(config.specs_of(self.shards), self._groups, strict=True):
            num_slots = memory.num_state_slots if group is None else memory.num_slots[group]
            shapes = config.cache_shapes(spec, num_slots, sharding)
            self.cache.append(self._enlarged(old.pop(0) if old else None, shapes))
        self._spacers = self._leave_gaps() if memory.config.on_gpu else ()
        if not keep:
            self._forwards = {}
            self._last_sampled: Any = np.zeros(memory.config.batching.max_running, np.int32)
            self._last_hidden: tuple[Any, Sequence[Scheduled]] = (None, ())
            self._penalties: PenaltyTables | None = None
            self._slot_owners: dict[int, RunningRequest] = {}
        elif self._penalties is not None:
            self._penalties = self._enlarged(self._penalties, self._penalty_shapes())

    def layers_of(self, group: int | None) -> list[int]:
        return [n for n, own in enumerate(self._groups) if own == group]

    def expect(self, requests: Sequence[Request]) -> None:
        """The next step that has to compile also starts the programs to decode `requests`."""
        if self.memory.config.on_gpu:  # A CPU has no cores to spare for programs it may not need.
            self._expected = requests

    def compile_ahead(self, samplings: Sequence[Sampling]) -> None:
        """Compiles a server's dense steps of every shape, and each of those ways to sample."""
        memory, pattern = self.memory, self.memory.config.policy.for_prompt(1)
        futures, dense = [], Dense() if pattern.is_sparse else pattern
        for shape in TokenBudget.dense_shapes(memory):
            shape = with_key_splits(shape, dense, memory.max_length, memory)
            batch = ScheduledBatch(
                num_running=0, prefill_shape=shape, decode_pattern=pattern.decode_pattern
            )
            for num_rows in {0, memory.max_running if memory.config.batching.mixes_decodes else 0}:
                inputs = step_inputs.for_chunks(batch, num_rows, memory)
                bundle = Bundle.of(inputs)
                for has_logits in (True,) if num_rows else (True, False):
                    futures += self._start_forward(inputs, bundle, dense, has_logits).blocks
        for sampling in samplings:
            futures += self._start_decodes([sampling] * memory.max_running, pattern.decode_pattern)
        self.compiler.wait(futures)

    def execute(self, batch: ScheduledBatch) -> PendingOutput | None:
        """Dispatches a step, and returns before the device has run it. The last stage has
        results."""
        inputs = step_inputs.for_forward(batch, self.memory)
        num_decode_rows = inputs.metadata[0].num_decode_rows
        bundle = Bundle.of(inputs, has_repeats=batch.has_drafts)  # The device is waiting for it.
        forward = self._start_forward(inputs, bundle, batch.pattern, batch.has_logits)
        samples = bool(batch.samplers) and self._after is None
        if not all(future.done() for future in forward.blocks):
            if samples:
                self._start_sampler(step_inputs.for_sampling(batch, num_decode_rows, self.memory))
            self._start_expected()

        if batch.answer_snapshots:
            self._copy_states(step_inputs.for_answer_snapshots(batch, self.memory))
        hidden, counts = self._run_forward(forward, batch, inputs, bundle)
        sampled = scores = None
        if samples:
            sample_inputs = step_inputs.for_sampling(batch, num_decode_rows, self.memory)
            rows = self._gather(hidden, sample_inputs.hidden_rows) if batch.chunks else hidden
            sampled = self._sample(batch, rows, sample_inputs)
        if self._head is not None:
            self._run_head(
                self._ends, hidden, step_inputs.for_head(batch, inputs), only_writes=True
            )
            self._last_hidden = (rows, batch.sample_rows) if sampled else (None, ())
        if batch.forks:
            self._copy_forked_pages(batch)
        if self._after is not None:
            self._after.send((hidden, counts), self._passed_shapes(inputs))
            return None
        if score_inputs := step_inputs.for_scoring(batch, num_decode_rows, self.memory):
            hidden_rows, targets = score_inputs
            arguments = (self._ends.arrays, self._gather(hidden, hidden_rows), targets)
            most = max(chunk.running.request.num_top for chunk in batch.all_chunks)
            static = programs.Scorer(self._ends.structure, most and top_bucket(most))
            scores = self.compiler.run(programs.score, static, *arguments)
        return PendingOutput(batch, sampled, scores, counts)

    def keep_accepted_states(self, batch: ScheduledBatch) -> None:
        self._copy_states(step_inputs.for_accepted_states(batch, self.memory))

    def draft(
        self, batch: ScheduledBatch, blocks: Mapping[int, Any] | None
    ) -> tuple[jax.Array, Any]:
        """The next tokens, if each full layer attends only its `blocks`. With None, it chooses
        them.

        Also returns those blocks.
        """
        inputs, config = step_inputs.for_forward(batch, self.memory), self.memory.config
        changes: dict[str, Any] = {"shared": None, "chooses_draft_blocks": blocks is None}
        inputs = inputs._replace(
            metadata=tuple(dataclasses.replace(x, **changes) for x in inputs.metadata)
        )
        if blocks is None:
            shape = (len(inputs.tokens.ids), config.shards.num_devices, CHOSEN_BLOCKS)
            sharding = self._replicated.update(spec=config.shards.cache_partition)
            like, policy = (
                jax.ShapeDtypeStruct(shape, np.int32, sharding=sharding),
                batch.decodes[0].running.plan.policy,
            )
            layers = [
                n
                for n, spec in enumerate(config.cache_specs)
                if isinstance(spec, CacheSpec) and not (spec.index or policy.window(spec))
            ]
            blocks = dict(
                zip(layers, self.compiler.run(programs.zeros, (like,) * len(layers)), strict=True)
            )
        for n, own in blocks.items():
            self.cache[n] = self.cache[n]._replace(draft_blocks=own)
        bundle = Bundle.of(inputs)
        hidden, _ = self._run_forward(
            self._start_forward(inputs, bundle, Dense()), batch, inputs, bundle
        )
        blocks = {n: self.cache[n].draft_blocks for n in blocks}
        for n in blocks:
            self.cache[n] = self.cache[n]._replace(draft_blocks=None)
        return self._sample_drafts(
            self._ends, hidden, step_inputs.for_drafts(batch, self.memory)
        ), blocks

    def has_just_sampled(self, request: Request) -> bool:
        """If so, the head can go on from its last hidden state."""
        return any(x.running.request is request for x in self._last_hidden[1])

    def draft_with_head(
        self, batch: ScheduledBatch, hidden: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The tokens after next and the head's hidden states, from its last ones or the model's."""
        ends, sampling = self._of_head[1], step_inputs.for_drafts(batch, self.memory)
        source = self._ends if hidden is None else ends
        if hidden is None:
            last, rows = self._last_hidden
            places = {(x.running, x.end): row for row, x in enumerate(rows)}
            own = [places[x.running, x.start] for x in batch.decodes]
            hidden = self._gather(
                last, np.resize(np.array(own, np.int32), len(sampling.hidden_rows))
            )
        hidden = self._run_head(source, hidden, step_inputs.for_head_draft(batch, self.memory))
        return self._sample_drafts(ends, hidden, sampling), hidden

    def _run_head(
        self, ends: Flat, hidden: jax.Array, inputs: ForwardInputs, *, only_writes: bool = False
    ) -> jax.Array:
        head = self._of_head[0]
        static = programs.HeadStep(
            (head.structure, ends.structure), self._groups[-1] or 0, only_writes
        )
        arguments = (hidden, self.cache[-1], Bundle.of(inputs), self._last_sampled)
        hidden, self.cache[-1] = self.compiler.run(
            programs.run_head, static, (head.arrays, ends.arrays), *arguments
        )
        if self._is_simulated:
            jax.block_until_ready(self.cache[-1])
        return hidden

    def _sample_drafts(self, ends: Flat, hidden: jax.Array, inputs: SampleInputs) -> jax.Array:
        static = programs.Sampler(ends.structure, inputs.needs, len(self._last_sampled))
        arguments = (ends.arrays, hidden, inputs.settings, None, None)
        self._last_sampled = self.compiler.run(programs.next_tokens, static, *arguments)[0].tokens
        return self._last_sampled

    def _enlarged[T](self, old: T | None, shapes: T) -> T:
        """Arrays of `shapes` that start with the rows of `old`, and are zero beyond."""
        if old is not None and jax.tree.leaves(old)[0].shape == jax.tree.leaves(shapes)[0].shape:
            return old
        new = self.compiler.run(programs.zeros, shapes)
        if old is None:
            return new
        return self.compiler.run(programs.overwrite, None, new, old, np.int32(0))

    def _leave_gaps(self) -> Sequence[jax.Array]:
        """Allocates buffers with small gaps between them, for the short-lived arrays of a step.

        Those would otherwise shift a decode program's temporaries from one step to the next, and
        its CUDA graph would be recorded again each time.
        """
        buffer = jax.ShapeDtypeStruct((2**20,), np.int8, sharding=self._replicated)
        return jax.block_until_ready(self.compiler.run(programs.zeros, (buffer,) * 8))[1::2]

    def _run_forward(
        self, forward: _Forward, batch: ScheduledBatch, inputs: ForwardInputs, bundle: Bundle
    ) -> tuple[jax.Array, Any]:
        """Returns the hidden states, and the counts of the prefill rows."""
        embed, *compiled = self.compiler.wait([forward.embed, *forward.blocks])
        x, metadata = embed(self._ends.arrays, bundle, self._last_sampled, forward.buffers)
        counts, size = None, len(self._prefill_blocks) // len(compiled)
        if self._before is not None:
            x, counts = self._before.receive(self._passed_shapes(inputs))
        elif (shape := self._counts_shape(inputs)) is not None:
            counts = np.zeros(shape.shape, shape.dtype)
        for n, block in enumerate(self._blocks_for(inputs)):
            layers = slice(n * size, (n + 1) * size)
            rows = {  # The device has the earlier blocks to run meanwhile.
                place: self._ngram_rows(forward, table, batch, inputs)
                for place, table in self._tables_in(layers).items()
            }
            x, self.cache[layers], counts = compiled[n](
                block.arrays, x, self.cache[layers], metadata, forward.patterns[n], counts, rows
            )
            if self._is_simulated:
                x.block_until_ready()
        if forward.buffers is not None:
            forward.buffers = (None if self._before else x, metadata)
        return x, counts

    def _ngram_rows(
        self, forward: _Forward, table: NgramTable, batch: ScheduledBatch, inputs: ForwardInputs
    ) -> Any:
        windows = step_inputs.ngram_windows(batch, inputs, table.config.size, self._last_sampled)
        rows = table.rows(windows)
        if forward.buffers is None:
            return rows
        # Decode's rows take the last step's buffer, so that its CUDA graph sees one address.
        old = forward.ngram_rows.pop(table, rows)
        new = self.compiler.run(programs.overwrite, None, old, rows, np.int32(0))
        forward.ngram_rows[table] = new
        return new

    def _copy_forked_pages(self, batch: ScheduledBatch) -> None:
        shards = self.shards
        for group in range(len(self.memory.num_pages)):
            copies = step_inputs.for_forks(batch, group, self.memory)
            for n, pages in itertools.product(self.layers_of(group), copies):
                self.cache[n] = self.compiler.run(
                    programs.copy_pages, shards, self.cache[n], *pages
                )
        if self.memory.config.state_bytes:
            self._copy_states(step_inputs.for_forks(batch, None, self.memory))

    def _copy_states(self, copies: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        shards, layers = self.shards, self.layers_of(None)
        for slots in copies if layers else ():
            states = [self.cache[n] for n in layers]
            states = self.compiler.run(programs.copy_states, shards, states, *slots)
            for n, state in zip(layers, states, strict=True):
                self.cache[n] = state

    def _gather(self, hidden: jax.Array, rows: np.ndarray) -> jax.Array:
        return self.compiler.run(programs.gather_hidden, None, hidden, rows)

    def _sample(
        self, batch: ScheduledBatch, hidden: jax.Array, inputs: SampleInputs
    ) -> programs.Sampled:
        self._load_penalties(batch.samplers)
        (next_tokens,) = self.compiler.wait([self._start_sampler(inputs)])
        tables = self._penalties if inputs.penalizes else None
        allowed = None
        if (masks := self._masks_shape(inputs)) is not None:
            # This waits for the step before, while the device has this one's layers to run.
            allowed = step_inputs.allowed_tokens(batch, np.asarray(self._last_sampled), masks.shape)
        sampled, tables = next_tokens(self._ends.arrays, hidden, inputs.settings, tables, allowed)
        self._last_sampled, self._penalties = sampled.tokens, tables or self._penalties
        return sampled

    def _load_penalties(self, samplers: Sequence[RunningRequest | None]) -> None:
        """Fills the row of each request that is about to be penalized for the first time."""
        for running in filter(None, samplers):
            sampling = running.request.sampling
            if sampling is None or not sampling.penalizes:
                continue
            if self._slot_owners.get(running.slot) is running:
                continue
            shapes = self._penalty_shapes()
            tables = self._enlarged(self._penalties, shapes)
            row = PenaltyTables.row_for(running.request, shapes.bias.shape[1])
            slot = np.int32(running.slot)
            self._penalties = self.compiler.run(programs.overwrite, None, tables, row, slot)
            self._slot_owners[running.slot] = running

    def _start_forward(
        self, inputs: ForwardInputs, bundle: Bundle, pattern: ModelPattern, has_logits: bool = True
    ) -> _Forward:
        """If nothing reads its result, the last layer only writes its cache."""
        memory, has_chunks = self.memory, inputs.metadata[0].prefills is not None
        is_read = has_logits or self._after is not None or self._head is not None
        is_read |= memory.config.batching.is_invariant  # Another program might round otherwise.
        sizes = (memory.num_slots, memory.config.state_bytes and memory.num_state_slots)
        drafts = any(getattr(x, "draft_blocks", None) is not None for x in self.cache)
        key = (bundle.structure, bundle.shapes, pattern, sizes, memory.mlp_slice, drafts, is_read)
        if key in self._forwards and not any(map(_has_failed, self._forwards[key].blocks)):
            return self._forwards[key]

        blocks, (x, counts) = self._blocks_for(inputs), self._passed_shapes(inputs)
        size, numbers = len(self._prefill_blocks) // len(blocks), self.shards.held_layers
        program = programs.prefill_layers if has_chunks else programs.decode_layers
        decodes = map(inputs.metadata[0].decode_pattern.for_layer, numbers)
        patterns = [
            programs.Patterns(pattern.for_layer(numbers[n]) if has_chunks else None, list(own))
            for n, own in enumerate(itertools.batched(decodes, size))
        ]
        compiled = []
        mlp_slice = memory.mlp_slice if has_chunks else None
        for n, block in enumerate(blocks):
            layers = slice(n * size, (n + 1) * size)
            groups = tuple(group or 0 for group in self._groups[layers])
            only_writes = not is_read and block is blocks[-1]
            static = programs.Layers(block.structure, groups, mlp_slice, only_writes, block.stacks)
            arguments = (block.arrays, x, self.cache[layers], inputs.metadata, patterns[n], counts)
            rows = {
                place: jax.ShapeDtypeStruct((*x.shape[:2], table.config.embed_dim), x.dtype)
                for place, table in self._tables_in(layers).items()
            }
            copy = n if self._copies_decode and not has_chunks else 0
            compiled.append(self.compiler.start(program, static, *arguments, rows, copy=copy))
        embedded = None if self._before or has_chunks else np.zeros(x.shape, x.dtype)
        buffers = None if has_chunks else (embedded, inputs.metadata)
        embed = self.compiler.start(
            programs.embed,
            self._ends.structure,
            self._ends.arrays,
            bundle,
            self._last_sampled,
            buffers,
        )
        if len(self._forwards) == _MAX_REMEMBERED_STEPS:
            self._forwards = {}
        self._forwards[key] = _Forward(embed, compiled, patterns, buffers)
        return self._forwards[key]

    def _start_sampler(self, inputs: SampleInputs) -> Future[Compiled]:
        return self.compiler.start(
            programs.next_tokens,
            programs.Sampler(
                self._ends.structure, inputs.needs, self.memory.config.batching.max_running
            ),
            self._ends.arrays,
            self._hidden_shape(len(inputs.hidden_rows), 1),
            inputs.settings,
            self._penalty_shapes() if inputs.penalizes else None,
            self._masks_shape(inputs),
        )

    def _start_expected(self) -> None:
        requests, self._expected = self._expected, ()
        decoding = [x for x in requests if x.sampling and x.sampling.max_tokens > 1]
        if rows := [x.sampling for x in decoding if x.sampling]:
            plans = [x.plan for x in decoding]
            self._start_decodes(rows, plans[0].decode_pattern, plans)

    def _start_decodes(
        self, rows: Sequence[Sampling], pattern: ModelPattern, plans: Sequence[PrefillPlan] = ()
    ) -> list[Future[Compiled]]:
        """A batch shrinks as its requests end, so it meets each smaller size in turn."""
        counts, futures = range(1, min(len(rows), self.memory.max_running) + 1), []
        most = {row_bucket(count, self.memory): count for count in counts}
        for size, count in reversed(most.items()):
            shared = cascade.expected(plans, count, size, self.memory.config)
            inputs = step_inputs.for_decode([], size, pattern, self.memory, shared)
            futures += self._start_forward(inputs, Bundle.of(inputs), Dense()).blocks
            if self._after is None:
                futures.append(self._start_sampler(step_inputs.expected_sampling(rows, size)))
        return futures

    def _tables_in(self, layers: slice) -> dict[int, NgramTable]:
        numbers = self.shards.held_layers[layers]
        return {numbers.index(n): x for n, x in self._tables.items() if n in numbers}

    def _blocks_for(self, inputs: ForwardInputs) -> list[Block]:
        return self._decode_blocks if inputs.metadata[0].prefills is None else self._prefill_blocks

    def _passed_shapes(self, inputs: ForwardInputs) -> tuple[jax.ShapeDtypeStruct, Any]:
        """What one layer gives the next: the hidden states, and the counts."""
        spec = programs.SPLIT_TOKENS if inputs.metadata[0].splits_tokens else jax.P()
        x = self._hidden_shape(*inputs.tokens.ids.shape)
        return x.update(sharding=self._replicated.update(spec=spec)), self._counts_shape(inputs)

    def _hidden_shape(self, *shape: int) -> jax.ShapeDtypeStruct:
        config = self.memory.config.policy.config
        return jax.ShapeDtypeStruct((*shape, residual_size(config)), config.dtype)

    def _counts_shape(self, inputs: ForwardInputs) -> jax.ShapeDtypeStruct | None:
        if (rows := inputs.metadata[0].prefills) is None:
            return None
        shards = self.shards
        shape = (shards.count, len(rows.q_lens), NUM_COUNTS)
        return jax.ShapeDtypeStruct(shape, np.float32, sharding=shards.sharding("devices"))

    def _masks_shape(self, inputs: SampleInputs) -> jax.ShapeDtypeStruct | None:
        shape = constraints.mask_shape(
            len(inputs.hidden_rows), self.memory.config.policy.config.vocab_size
        )
        return jax.ShapeDtypeStruct(shape, np.uint32) if inputs.constrains else None

    def _penalty_shapes(self) -> PenaltyTables:
        held = 0 if self._penalties is None else len(self._penalties.bias)
        shape = (max(self.memory.max_running, held), self.memory.config.policy.config.vocab_size)
        return PenaltyTables(
            *(
                jax.ShapeDtypeStruct(shape, x, sharding=self._replicated)
                for x in (np.int32, np.float32)
            )
        )


def _has_failed(future: Future[Compiled]) -> bool:
    return future.done() and future.exception() is not None
