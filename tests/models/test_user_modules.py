"""A user's wrapped, replaced or subclassed module takes effect everywhere, or is refused by name.

Each change is compared with a stock model whose weights were scaled to the same effect.
"""

import collections
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import greedy, load, random_prompt

import lcattn
from lcattn.models import MLP, Attention, Decoder, DecoderLayer

PROMPT = random_prompt(40)


class TripledAttention(Attention):
    def __call__(self, x, **options):
        return 3 * super().__call__(x, **options)


class TripledMLP(MLP):
    def __call__(self, x):
        return 3 * self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class TripledLayer(DecoderLayer):
    def add_residual(self, x, update):
        return x + 3 * update


class Times(nnx.Module):
    def __init__(self, inner, factor=3.0):
        self.inner, self.factor = inner, nnx.Param(jnp.asarray(factor, jnp.float32))

    def __call__(self, x, **options):
        return self.inner(x, **options) * self.factor[...]


class Around(nnx.Module):
    def __init__(self, inner, function):
        self.inner, self.function = inner, function

    def __call__(self, x, **options):
        return self.function(self.inner, x, **options)


def subclass(layer):
    layer.self_attn.__class__ = TripledAttention


def rebuild(layer):
    new = TripledAttention(layer.config, 1, rngs=nnx.Rngs(1))
    nnx.update(new, nnx.state(layer.self_attn))
    layer.self_attn = new


def rebuild_mlp(layer):
    new = TripledMLP(layer.config, rngs=nnx.Rngs(1))
    new.gate_proj, new.up_proj = layer.mlp.gate_proj, layer.mlp.up_proj
    new.down_proj, layer.mlp = layer.mlp.down_proj, new


def wrap(path, wrapper=Times):
    def change(layer):
        *parents, name = path.split(".")
        owner = getattr(layer, parents[0]) if parents else layer
        setattr(owner, name, wrapper(getattr(owner, name)))

    return change


def rematerialized(attention):
    return Around(
        attention, lambda m, x, **options: 3 * nnx.remat(lambda m, x: m(x, **options))(m, x)
    )


O_PROJ, DOWN = "self_attn.o_proj", "mlp.down_proj"
VALUES_ONLY = np.repeat([1.0, 3.0], [96, 32])  # 4 query heads, and 2 each of keys and values
CHANGES = {
    "subclass": (subclass, [O_PROJ]),
    "rebuilt": (rebuild, [O_PROJ]),
    "wrapped": (wrap("self_attn"), [O_PROJ]),
    "remat": (wrap("self_attn", rematerialized), [O_PROJ]),
    "values": (wrap("self_attn.qkv_proj", lambda m: Times(m, VALUES_ONLY)), [O_PROJ]),
    "o_proj": (wrap(O_PROJ), [O_PROJ]),
    "mlp": (rebuild_mlp, [DOWN]),
    "norm": (wrap("post_attention_layernorm"), ["post_attention_layernorm"]),
    "layer": (lambda layer: setattr(layer, "__class__", TripledLayer), [O_PROJ, DOWN]),
}


def scaled(paths, factor=3, name="qwen3", **options):
    llm = load(name, **options)
    for path in paths:
        module = llm.model.layers[1]
        for step in path.split("."):
            module = getattr(module, step)
        module.weight[...] *= factor
    return llm


def assert_same_answers(llm, like):
    got, want = (x.generate(PROMPT, greedy(8, logprobs=0))[0] for x in (llm, like))
    assert got.token_ids == want.token_ids
    np.testing.assert_allclose(got.logprobs, want.logprobs, atol=2e-4)
    np.testing.assert_allclose(llm.score(PROMPT), like.score(PROMPT), atol=2e-4)


def cases():
    for name in CHANGES:
        yield pytest.param(name, 2, marks=[] if name == "subclass" else [pytest.mark.slow])
    yield pytest.param("subclass", 1, marks=pytest.mark.slow)


@pytest.mark.in_ci("rebuilt|values|mlp|layer|subclass")
@pytest.mark.parametrize(("name", "devices"), list(cases()))
def test_a_changed_module_takes_effect(name, devices):
    change, paths = CHANGES[name]
    llm, like = load("qwen3", tensor_parallel=devices), scaled(paths)
    before = llm.score(PROMPT)
    change(llm.model.layers[1])
    assert np.abs(llm.score(PROMPT) - before).max() > 0.1
    assert_same_answers(llm, like)
    assert_same_answers(load(llm.model, tensor_parallel=3 - devices), like)


@pytest.mark.in_ci("rebuilt|values")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices"), [("subclass", 1), *((x, 2) for x in ("rebuilt", "remat", "values", "mlp"))]
)
def test_it_takes_effect_in_training(name, devices):
    change, paths = CHANGES[name]
    llm, like = load("qwen3", tensor_parallel=devices), scaled(paths)
    change(llm.model.layers[1])

    @nnx.jit
    @nnx.value_and_grad
    def loss(model):
        return model.score(np.array([PROMPT]), backend="xla", remat=True).mean()

    (got, gradient), (want, expected) = loss(llm.model), loss(like.model)
    np.testing.assert_allclose(got, want, atol=1e-4)
    np.testing.assert_allclose(
        *(x.embed_tokens.weight[...] for x in (gradient, expected)), atol=1e-4
    )


@pytest.mark.in_ci("context|fp8")
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"context_parallel": 2, "tensor_parallel": 2}, {"data_parallel": 2}, {"quantization": "fp8"}],
    ids=str,
)
def test_it_survives_every_way_to_load(options):
    model = load("qwen3").model
    model.layers[1].mlp = Times(model.layers[1].mlp, 4.0)
    model.layers[1] = Around(model.layers[1], lambda layer, x, **options: layer(x, **options))
    llm, like = load(model, **options), load(scaled([DOWN], 4).model, **options)
    assert_same_answers(llm, like)
    np.testing.assert_allclose(llm.qkv(PROMPT, layer=1)[0], like.qkv(PROMPT, layer=1)[0], atol=1e-4)


@pytest.mark.in_ci("tensor")
@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"quantization": "fp8"}], ids=str
)
def test_dropout_runs_once_it_is_switched_off(options, stacked_weights):
    model = load("qwen3").model
    for layer in model.layers:
        layer.mlp = nnx.Sequential(layer.mlp, nnx.Dropout(0.1, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=r"call model.eval\(\)"):
        load(model, **options)
    model.eval()
    assert_same_answers(load(model, **options), load("qwen3", **options))


@pytest.mark.in_ci("2")
@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_dropout_draws_anew_at_each_step_of_training_with_remat_or_without(devices):
    def two_steps(remat):
        model, tokens = load("qwen3", tensor_parallel=devices).model, np.array([PROMPT])
        for layer in model.layers:
            layer.mlp = nnx.Sequential(layer.mlp, nnx.Dropout(0.3, rngs=nnx.Rngs(0)))
        rebuild(model.layers[1])
        loss = nnx.value_and_grad(lambda m: m.score(tokens, backend="xla", remat=remat).mean())
        step = nnx.jit(loss)
        return [float(step(model)[0]) for _ in range(2)]

    first, second = two_steps(remat=False)
    assert abs(first - second) > 0.01
    assert two_steps(remat=True) == pytest.approx([first, second], abs=1e-4)


class Nested:
    def __init__(self):
        self.outer = types.SimpleNamespace(inner=types.SimpleNamespace(factor=1.0, owner=self))

    def __getitem__(self, _):
        return self.outer.inner.factor

    def __setitem__(self, _, factor):
        self.outer.inner.factor = factor


@pytest.mark.in_ci("list|nested|array")
@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: [1.0], id="list"),
        pytest.param(lambda: {0: 1.0}, id="dict"),
        pytest.param(lambda: collections.UserList([1.0]), id="object"),
        pytest.param(Nested, id="nested"),
        pytest.param(lambda: np.ones(1), id="array"),
        pytest.param(lambda: nnx.Param(np.ones(1)), id="parameter"),
    ],
)
def test_a_change_in_place_takes_effect(make):
    class TimesFirst(nnx.Module):
        def __init__(self, inner):
            self.inner, self.factors = inner, make()

        def __call__(self, x):
            return self.inner(x) * self.factors[0]

    llm = load("qwen3")
    llm.model.layers[1].mlp = own = TimesFirst(llm.model.layers[1].mlp)
    for factor in (1.0, 3.0, 5.0):
        own.factors[0] = factor
        np.testing.assert_allclose(
            llm.score(PROMPT), scaled([DOWN], factor).score(PROMPT), atol=2e-4
        )


@pytest.mark.slow
def test_a_change_to_a_modules_class_attribute_takes_effect():
    class Times(MLP):
        factor = 1.0

        def __call__(self, x):
            return super().__call__(x) * self.factor

    llm = load("qwen3")
    llm.model.layers[1].mlp.__class__ = Times
    llm.score(PROMPT)
    Times.factor = 3.0
    np.testing.assert_allclose(llm.score(PROMPT), scaled([DOWN], 3.0).score(PROMPT), atol=2e-4)


@pytest.mark.slow
def test_a_module_may_record_its_activations_and_keep_the_cache():
    def recording(own, x):
        jax.debug.callback(own.seen.append, x)
        return own.inner(x)

    llm, prompt = load("qwen3"), random_prompt(300)
    kind = type("Recording", (Around,), {"__call__": recording})
    llm.model.layers[0].mlp = own = kind(llm.model.layers[0].mlp, None)
    own.seen = []
    assert llm.generate(prompt, greedy(1))[0].cached_tokens == 0
    own.seen.clear()
    assert llm.generate(prompt, greedy(1))[0].cached_tokens == 256 and own.seen


@pytest.mark.slow
def test_attention_may_be_skipped_and_a_decoder_may_change_its_ends():
    class Warm(Decoder):
        def logits(self, hidden):
            return super().logits(hidden) / 2

    llm, like = load("qwen3"), scaled([O_PROJ], 0)
    llm.model.layers[1].self_attn = Around(llm.model.layers[1].self_attn, lambda _, x: 0 * x)
    llm.model.__class__ = Warm
    like.model.norm.weight[...] /= 2
    assert_same_answers(llm, like)


@pytest.mark.parametrize(
    ("path", "function", "message"),
    [
        ("mlp", lambda m, x: m(x + 1e-3 * jnp.roll(x, 1, 1)), "mixes tokens"),
        ("mlp", lambda m, x: m(x) + jnp.arange(x.shape[1])[:, None], "equal tokens different"),
        ("self_attn", lambda m, x: m(m(x)), "calls one Attention twice"),
        ("self_attn", lambda m, x: nnx.clone(m)(x), "calls a copy"),
        ("self_attn", lambda m, x: m(x, pattern=lcattn.AShape()), "pass pattern= to the LLM"),
    ],
)
def test_what_cannot_work_is_refused_by_name(path, function, message):
    llm = load("qwen3")
    layer = llm.model.layers[1]
    setattr(layer, path, Around(original := getattr(layer, path), function))
    for attempt in (lambda: llm.generate(PROMPT), lambda: load(llm.model)):
        with pytest.raises(
            ValueError, match=rf"model.layers.1 \(with .*Around at {path}.*{message}"
        ):
            attempt()
    setattr(layer, path, original)
    assert_same_answers(llm, load("qwen3"))


def test_other_changes_are_refused_by_name(tmp_path):
    class Own(Decoder):
        def __call__(self, tokens):
            return -super().__call__(tokens)

    def refuses(change, message, attempt=lambda llm: llm.generate(PROMPT), **options):
        llm = load("qwen3", **options)
        change(llm.model)
        with pytest.raises(ValueError, match=message):
            attempt(llm)

    def save(llm):
        llm.save(tmp_path / "saved")

    flax = nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0))
    refuses(lambda m: setattr(m.layers[0], "self_attn", flax), "MultiHeadAttention.* has 0 lcattn")
    refuses(lambda m: setattr(m, "__class__", Own), r"with Own\): it overrides __call__")
    refuses(lambda m: setattr(m, "lm_head", Times(m.lm_head)), "lm_head is replaced")
    refuses(lambda m: setattr(m.layers[1].self_attn, "window", 9), "window=9.*a new LLM")
    refuses(lambda m: wrap("self_attn.k_norm")(m.layers[0]), "k_norm", kv_cache_dtype="fp8")
    refuses(lambda m: subclass(m.layers[1]), r"layers.1.self_attn \(TripledAttention\)", save)
    refuses(lambda m: setattr(m.layers[1].self_attn, "scale", 1.0), "self_attn.scale", save)
    assert not list(tmp_path.iterdir())
