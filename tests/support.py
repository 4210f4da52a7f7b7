"""Paths and small models that several test files use."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import string
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

import lcattn
from lcattn.attn import backends
from lcattn.attn.attend import attend
from lcattn.attn.context import LayerAttention
from lcattn.attn.paged.cascade import SharedPrefixes
from lcattn.attn.paged.metadata import AttentionMetadata, Rows
from lcattn.attn.paged.spec import LayerCache
from lcattn.attn.parallel.context_parallel import ContextParallel
from lcattn.engine.frontend.params import Sampling
from lcattn.engine.layout import choose_replicas
from lcattn.engine.runner import programs
from lcattn.engine.runner.programs import Bundle
from lcattn.engine.sampling.sampler import Needs, SamplingMetadata
from lcattn.models.decoder import abstract_decoder, without_layers
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives import layouts

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
PUBLISHED = ROOT.parent / "shared"
"""Published configs and pattern files, which are not ours to ship. Tests skip without them."""
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason=f"{PUBLISHED} is absent")
CARD = Card.of(jax.devices()[0])
HAS_KERNELS = CARD is not None and CARD.major >= 8

needs_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")

WIDE = lcattn.models.ModelConfig(
    vocab_size=64,
    hidden_size=64,
    mlp_size=64,
    num_layers=2,
    num_q_heads=4,
    num_kv_heads=2,
    head_dim=64,
    max_position=2**18,
)
"""Small, with heads that the kernels take."""

BOS, EOS = 62, 63
ALPHABET = string.ascii_letters + " .,:?!\n012"


def backend_named(name):
    return backends.resolve(name, "float16", 64, jax.devices()[0], traced=True).backend


@contextlib.contextmanager
def interpreted():
    gpu_callbacks.reset_gpu_interpret_mode_state()
    with layouts.interpreted():
        yield
        jax.effects_barrier()
    assert not gpu_callbacks.get_races().races_found


def lower(function, *shapes):
    return jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()


def greedy(max_tokens, **fields):
    return lcattn.SamplingParams(max_tokens=max_tokens, temperature=0, **fields)


def random_prompt(length, seed=0, vocab_size=62):
    return np.random.default_rng(seed).integers(vocab_size, size=length).tolist()


def expected(name, file="expected.json"):
    return json.loads((FIXTURES / name / file).read_text())


def load(model, **options):
    model = FIXTURES / model if isinstance(model, str) else model
    return lcattn.LLM(
        model, **{"progress": False, "backend": "xla", "speculation": "off"} | options
    )


shared_llm = functools.cache(load)


def tokens(results):
    return [result.token_ids for result in results]


def process(*arguments, cache, **variables):
    """The arguments of `subprocess.run` for a Python that keeps every program in `cache`."""
    variables = {
        "PYTHONPATH": ROOT,
        "XDG_CACHE_HOME": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_NUM_CPU_DEVICES": 1,
    } | variables
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return {"args": [sys.executable, *map(str, arguments)], "env": environment, "text": True}


def write_lines(path, lines):
    path.write_text("".join((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in lines))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def chain_of_references(length):
    """A schema that overflows the stack of a compiler which follows them by recursion."""
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def edit_json(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def copy_model(name, folder, **config):
    shutil.copytree(FIXTURES / name, folder)
    edit_json(folder / "config.json", **config)
    return folder


def add_tokenizer(folder, *, adds_bos=False, template=None):
    """Gives a tiny model a tokenizer with one token per character."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    text = [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]
    bos = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text[0]],
        "pair": text,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
    }
    edit_json(
        folder / "tokenizer.json",
        version="1.0",
        truncation={"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        added_tokens=[
            {"id": n, "content": token, "special": True} | flags
            for n, token in ((BOS, "<s>"), (EOS, "</s>"))
        ],
        post_processor=bos if adds_bos else None,
        decoder={"type": "Fuse"},
        model={
            "type": "BPE",
            "vocab": {c: n for n, c in enumerate([*ALPHABET, "<s>", "</s>"])},
            "merges": [],
        },
    )
    edit_json(
        folder / "tokenizer_config.json", bos_token={"content": "<s>"}, chat_template=template
    )
    return folder


EARLIER_JOB = [
    {"prompt": "Hi</s>"},
    {"prompt": "Who?", "context_file": "doc.txt"},
    {"prompt": "Who?", "context_file": "empty.txt"},
    {"messages": [{"role": "user", "content": "HiZ", "name": None}]},
    {"prompt": [1, 2, 3]},
]
"""The input of `fixtures/batch-v1/text.jsonl`."""


def earlier_model(folder):
    """Writes that job's files, and returns its model, which has all that is now read otherwise."""
    (folder / "doc.txt").write_text("a<s>b")
    (folder / "empty.txt").write_text("")
    model = copy_model("qwen3", folder / "model", max_new_tokens=3, repetition_penalty=1.5)
    (model / "generation_config.json").unlink()
    heads = {str(n): ["vertical_and_slash", 30, 100, 1] for n in range(4)}
    (model / "sparse_attention_config.json").write_text(json.dumps([heads] * 2))
    template = (
        "{{ 'a' * (strftime_now('%d') | int) }}{{ messages[0] | length }}{{ messages[0].content }}"
    )
    add_tokenizer(model, template=template)
    edit_json(model / "tokenizer_config.json", eos_token="Z")
    return model


def empty_cache(num_slots, num_kv_heads, head_dim, dtype):
    return LayerCache(*(jnp.zeros((num_slots, num_kv_heads, head_dim), dtype) for _ in "kv"))


@jax.jit(static_argnames=("backend", "dual_chunk"), donate_argnames="cache")
def attend_cached(q, k, v, cache, rows, pattern, *, rope, backend, dual_chunk=None):
    """Appends rows of k and v to the cache, and attends q over it, as a model's layer does."""
    rows = Rows(**rows, row_len=q.shape[1])
    metadata = AttentionMetadata(
        prefills=rows, backend=backend_named(backend), dual_chunk=dual_chunk
    )
    cache = metadata.write(cache, rows, k, v, LayerAttention(rope))
    return attend(metadata.inputs(cache, rows, q, pattern, LayerAttention(rope)), pattern), cache


def cache_shape(layer, num_slots, backend):
    shards = layer.self_attn.shards
    sharding = shards.mesh and shards.sharding().update(spec=shards.cache_partition)
    return layer.self_attn.cache_spec.shapes(
        num_slots, backend_named(backend), shards.config.dtype, shards.count, sharding
    )


def with_pages(llm, *num_pages):
    """Gives each group of layers that many pages, for good."""
    engine = llm._engine
    engine.resize(dataclasses.replace(engine.memory, num_pages=num_pages), keep=False)
    engine.planner.make_room = lambda *_: None
    return engine


def assert_no_page_leaks(engine):
    engine.clear_cache()
    for pool in (pool for replica in engine.replicas for pool in replica.scheduler.cache.pools):
        assert sorted(pool._free[0]) == list(range(1, pool.num_pages + 1))


def traced_steps(model, length, step, pattern, backend, *, mlp_slice, shared=None, stripe=256):
    """A step's programs, from abstract arrays: a prefill layer, and decode from end to end."""
    config, shards = model.config, model.shards
    whole = None if shards.mesh is None else shards.sharding()

    def shape(*sizes, dtype=config.dtype):
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=whole)

    def rows(count, row_len):
        lens = dict.fromkeys(["q_lens", "kv_lens", "prompt_lens"], np.ones(count, np.int32))
        return Rows(page_table=np.zeros((count, length // 256), np.int32), **lens, row_len=row_len)

    options = {"backend": backend_named(backend), "dual_chunk": config.dual_chunk}
    options["cp"] = cp = ContextParallel(shards.context_count, stripe)
    slots, x = length // cp.count, shape(1, step, config.hidden_size)
    if cp.count > 1:
        x = x.update(sharding=whole.update(spec=programs.SPLIT_TOKENS))
    caches = [cache_shape(layer, slots, backend) for layer in model.layers]
    weights, structure = jax.tree.flatten([model.layers[-1]])
    prefill = programs.prefill_layers.trace(
        programs.Layers(structure, (0,), mlp_slice),
        weights,
        x,
        caches[:1],
        (AttentionMetadata(prefills=rows(1, step), **options),),
        programs.Patterns(pattern, [lcattn.Dense()]),
        None,
    )

    @jax.jit(donate_argnums=1)
    def decode(model, caches, inputs, last_sampled, sampling):
        weights, structure = jax.tree.flatten(without_layers(model))
        x, metadata = programs.embed.__wrapped__(structure, weights, inputs, last_sampled, None)
        weights, structure = jax.tree.flatten(list(model.layers))
        static = programs.Layers(structure, (0,) * len(caches), None)
        patterns = programs.Patterns(None, [lcattn.Dense()] * len(caches))
        x, caches, _ = programs.run_layers(static, weights, x, caches, metadata, patterns, None)
        weights, structure = jax.tree.flatten(without_layers(model))
        static = programs.Sampler(structure, Needs(), 2)
        return programs.next_tokens.__wrapped__(static, weights, x, sampling, None), caches

    ids = np.ones((2, 1), np.int32)
    metadata = AttentionMetadata(decodes=rows(2, 1), shared=shared, **options)
    inputs = Bundle.of((programs.StepTokens(ids, ids), (metadata,)))
    sampling = Bundle.of((SamplingMetadata.stack([Sampling()] * 2, [1, 1]), None))
    return prefill, decode.trace(model, caches, inputs, shape(2, dtype="int32"), sampling)


def traced(config, count, backend, length, step, pattern):
    return traced_on(*choose_replicas(config, count), backend, length, step, pattern)


def traced_on(shards, backend, length, step, pattern, **options):
    """The prefill layer and a decode step, from abstract arrays; also the model and a cache."""
    model = abstract_decoder(shards)
    for _, x in nnx.iter_graph(model):
        if isinstance(x, nnx.Param):
            x.set_value(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=shards.sharding(*x.axes)))
    two = np.ones(2, np.int32)
    shared = SharedPrefixes(
        members=np.ones((1, 16), np.int32), lens=two[:1], places=two, busy_groups=1
    )
    options = {"mlp_slice": step // 2, "shared": shared} | options
    steps = traced_steps(model, length, step, pattern, backend, **options)
    slots = length // shards.context_count
    return *steps, model, cache_shape(model.layers[0], slots, backend)


def train(model, trained, steps):
    optimizer = nnx.Optimizer(model, optax.adam(1e-3, eps=1e-6), wrt=trained)

    @nnx.jit
    def step(model, optimizer, ids):
        def loss(model):
            return -model.score(ids, backend="xla", remat=True).mean()

        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, trained))(model))

    for seed in range(steps):
        step(model, optimizer, np.array([random_prompt(24, seed % 2)]))
        jax.block_until_ready(nnx.state(model))  # Simulated devices deadlock with steps queued.


class Recent(lcattn.Pattern):
    """That of `fixtures/batch-v1/own-pattern.jsonl`, which holds a checksum of this code."""

    def __init__(self, width):
        self.width, self.blocks = width, np.zeros(1, np.int32)

    def keys(self, grid):
        return [lcattn.Band(farthest=self.width), self.blocks]
