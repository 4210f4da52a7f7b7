"""A user's own pattern, through every way in."""

import copy
import dataclasses
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_state, draw, gradients, quadratic
from support import FIXTURES, greedy, load, needs_devices, random_prompt, shared_llm, write_lines

import lcattn
from lcattn import Band, checksum
from lcattn.attn.patterns.custom import hook
from lcattn.shapes import UNBOUNDED


@dataclasses.dataclass(frozen=True, slots=True)
class Echo(lcattn.Pattern):
    period: int

    def keys(self, grid):
        return [Band(nearest=self.period, farthest=self.period + 8), Band(farthest=8)]


class Strided(lcattn.Pattern):
    """A plain class, with an array and a list among its attributes."""

    def __init__(self, backs, window):
        self.backs, self.window = np.array(backs), [window]

    def keys(self, grid):
        yield Band(farthest=self.window[0])
        yield Band(first_key=3, key_limit=150, nearest=20)
        yield grid.query_blocks - self.backs
        yield grid.heads


class Best(lcattn.Pattern):
    def keys(self, grid):
        return [grid.best(grid.scores(), 1)]


class Shape(lcattn.Pattern):
    def __init__(self, initial, local):
        self.initial, self.local = initial, local

    def keys(self, grid):
        return [Band(key_limit=self.initial), Band(farthest=self.local), np.array([0, 0, -1])]


def strided_mask(first, length):
    i, j = np.arange(first, length)[:, None], np.arange(length)
    own = (first + (i - first) // 128 * 128) // 128
    common = (i - j < 200) | ((j >= 3) & (j < 150) & (i - j >= 20))
    common |= (j // 128 == own - 1) | (j // 128 == own - 4)
    return np.stack([(common | (j // 128 == head)) & (j <= i) for head in range(4)])[None]


@pytest.mark.parametrize("period", [4, 100])
def test_bands_that_overlap_count_once(backend, dtype, period):
    q, k, v = draw(0, 1, 200, 300, dtype=dtype)
    got = lcattn.attention(q, k, v, Echo(period), return_lse=True, backend=backend)

    def rule(i, j):
        return (j <= i) & ((i - j < 8) | ((i - j >= period) & (i - j < period + 8)))

    assert_state(got, oracle.attend(q, k, v, rule), dtype)


@pytest.mark.parametrize("q_len", [1, pytest.param(300, marks=pytest.mark.slow)])
def test_bands_and_block_lists_together_under_dual_chunk(backend, dtype, q_len):
    q, k, v = draw(1, 1, q_len, 1000, dtype=dtype)
    pattern, chunks, mask = (
        Strided([1, 4], 200),
        lcattn.DualChunk(400, 70),
        strided_mask(1000 - q_len, 1000),
    )
    options = {"rope": lcattn.Rope(1e3), "dual_chunk": chunks, "backend": backend}
    np.testing.assert_array_equal(lcattn.attention_mask(q, k, pattern, **options), mask)
    got = lcattn.attention(q, k, v, pattern, return_lse=True, **options)
    assert_state(got, oracle.attend(q, k, v, mask, theta=1e3, chunks=chunks), dtype)


def test_gradients(backend, dtype):
    arrays, mask = draw(2, 1, 300, 1000, dtype=dtype), strided_mask(700, 1000)

    def ours(q, k, v):
        return lcattn.attention(q, k, v, Strided([1, 4], 200), return_lse=True, backend=backend)

    want = gradients(lambda *x: quadratic(*x, mask), *(x.astype("float32") for x in arrays))
    for got, expected in zip(gradients(ours, *arrays), want, strict=True):
        tolerance = 2 * oracle.TOLERANCE[dtype] * np.abs(expected).max()
        np.testing.assert_allclose(np.float32(got), expected, atol=tolerance)


def test_scores_find_the_block_that_holds_the_attention(backend, dtype):
    q, k, _ = (np.array(x) for x in draw(3, 1, 128, 4096, 1, 1))
    q[..., 0] = k[0, 640:768, 0, 0] = 9
    mask = lcattn.attention_mask(
        jnp.asarray(q, dtype), jnp.asarray(k, dtype), Best(), backend=backend
    )
    np.testing.assert_array_equal(mask[0, 0], np.tile(np.arange(4096) // 128 == 5, (128, 1)))


@settings(max_examples=200)
@given(st.lists(st.lists(st.integers(0, 9), min_size=4, max_size=4), max_size=4))
def test_any_bands_are_cut_into_a_partition(limits):
    names = ("first_key", "key_limit", "nearest", "farthest")
    bands = [Band(**dict(zip(names, x, strict=True))) for x in limits]
    key, distance = np.meshgrid(*[[*range(11), UNBOUNDED - 1]] * 2)

    def cover(bands):
        return sum(
            (x.first_key <= key)
            & (key < x.key_limit)
            & (x.nearest <= distance)
            & (distance < x.farthest)
            for x in bands
        ) + np.zeros_like(key)

    inside, outside = map(cover, hook._partition(bands))
    assert np.array_equal(inside, cover(bands) > 0) and (inside + outside == 1).all()


@pytest.mark.slow
def test_in_a_model_it_equals_the_built_in_pattern_of_the_same_keys():
    llm, prompt = load("smollm3"), random_prompt(700)
    own, built_in = Shape(130, 50), lcattn.AShape(130, 50)
    np.testing.assert_allclose(llm.score(prompt, own), llm.score(prompt, built_in), atol=1e-4)
    ours, theirs = (llm.generate(prompt, greedy(4), x)[0] for x in (own, built_in))
    assert (ours.token_ids, ours.pattern) == (theirs.token_ids, "Shape")


@pytest.mark.slow
def test_its_analysis_equals_that_of_the_built_in_pattern():
    llm, prompt = load("smollm3"), random_prompt(700)
    own, built_in = Shape(130, 50), lcattn.AShape(130, 50)
    analysis = llm.analyze(prompt, own)
    np.testing.assert_allclose(analysis.recall, llm.analyze(prompt, built_in).recall, atol=1e-4)
    assert analysis.plot_attention()._repr_png_()


@pytest.mark.slow
@needs_devices
def test_heads_keep_their_numbers_on_several_devices():
    prompt, pattern = random_prompt(700), Strided([1], 20)
    one, two = (load("qwen3", tensor_parallel=n).score(prompt, pattern) for n in (1, 2))
    np.testing.assert_allclose(one, two, atol=1e-4)


def test_a_changed_pattern_takes_no_pages_and_no_results_of_the_old_one(tmp_path):
    def define(width):
        class Mine(lcattn.Pattern):
            def keys(self, grid):
                return [Band(farthest=width + self.more)]

        Mine.more = 0
        return Mine

    llm, prompt, kind = load("qwen3"), random_prompt(300), define(5)
    changed = kind()
    changed.more = 1
    patterns = (kind(), kind(), changed, define(9)())
    assert [llm.generate(prompt, greedy(1), x)[0].cached_tokens for x in patterns] == [0, 256, 0, 0]

    def job(pattern):
        source = write_lines(tmp_path / "in", [{"prompt": [1], "max_tokens": 1}])
        return lcattn.run_batch(
            source, tmp_path / "out", FIXTURES / "qwen3", pattern=pattern, backend="xla"
        )

    assert (job(Echo(4)).answered, job(Echo(4)).resumed) == (1, 1)
    with pytest.raises(ValueError, match="pattern was Echo"):
        job(Echo(5))


def table(width):
    """A repr leaves its middle out."""
    return np.insert(np.zeros(2000, int), 1000, width)


class Plain:
    def __init__(self, width):
        self.width, self.lock, self.itself = width, threading.Lock(), self


class Holder(lcattn.Pattern):
    dense_end = True

    def __init__(self, held, read):
        self.held, self.read = held, read

    def keys(self, grid):
        return [Band(farthest=int(self.read(self.held)))]


HELD = {
    "list of arrays": (lambda n: [table(n)], lambda x: x[0][1000]),
    "array in an object": (lambda n: types.SimpleNamespace(of=table(n)), lambda x: x.of[1000]),
    "last digits": (lambda n: [np.array([1 + n * 2.0**-40])], lambda x: (x[0][0] - 1) * 2**40),
    "shape": (lambda n: np.zeros((n, 15 // n)), len),
    "function": (lambda n: lambda: n, lambda x: x()),
}


@pytest.mark.parametrize("kind", HELD)
def test_any_change_in_an_attribute_counts(kind):
    (make, read), (q, k, _) = HELD[kind], draw(0, 1, 1, 9)
    patterns = [Holder(make(width), read) for width in (3, 5)]
    assert [lcattn.attention_mask(q, k, x, backend="xla")[0, 0].sum() for x in patterns] == [3, 5]
    rebuilt = jax.tree.map(lambda x: x, [x.as_it_stands() for x in patterns])
    assert patterns[0] != patterns[1] and rebuilt[0] != rebuilt[1] and rebuilt == patterns
    assert kind == "function" or patterns[0] == Holder(make(3), read)


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: lcattn.Mixed(x, x)], ids=["alone", "Mixed"]
)
def test_a_model_follows_a_pattern_that_is_changed_in_place(wrap):
    own, prompt = Holder(Plain(5), lambda x: x.width), random_prompt(300)
    own.key = jax.random.key(0)
    own.llm = llm = load("qwen3", pattern=wrap(own))

    def ask(pattern=None):
        return llm.generate(prompt, greedy(2, logprobs=0), pattern)[0]

    assert [ask().cached_tokens, ask(wrap(own)).cached_tokens] == [0, 256]
    own.held.width = 9
    got, want = ask(), ask(wrap(Holder(9, int)))
    assert got.cached_tokens == 0
    np.testing.assert_allclose(got.logprobs, want.logprobs, atol=1e-4)


@pytest.mark.slow
def test_a_pattern_may_record_what_it_sees():
    class Recording(Shape):
        def keys(self, grid):
            jax.debug.callback(self.layers.append, grid.layer)
            return super().keys(grid)

    pattern = Recording(1, 5)
    pattern.layers = []
    load("qwen3").generate(random_prompt(600), greedy(1), pattern)
    assert [*map(int, pattern.layers)][:3] == [0, 1, 0]


@pytest.mark.slow
def test_a_copy_that_a_pattern_makes_for_a_layer_is_another_pattern():
    class Widening(Shape):
        def for_layer(self, layer):
            own = copy.copy(self)
            own.local += 4 * layer
            return own

    llm, prompt = load("qwen3"), random_prompt(200)
    want = llm.score(prompt, lcattn.Mixed([lcattn.AShape(128, 5), lcattn.AShape(128, 9)]))
    np.testing.assert_allclose(llm.score(prompt, Widening(1, 5)), want, atol=1e-4)


def test_prompts_run_in_one_order_wherever_a_patterns_functions_lie(monkeypatch):
    """Several processes must schedule alike, and a function has another address in each."""
    llm, orders = shared_llm("qwen3"), []
    prompts = [[*random_prompt(256, n % 5), n] for n in range(10)]

    def note_order(requests):
        orders.append([request.plan.prompt[-1] for request in requests])
        raise InterruptedError

    monkeypatch.setattr(llm._engine, "make_room", note_order)
    for pattern in [Holder(3, lambda x: x) for _ in range(2)]:
        with pytest.raises(InterruptedError):
            llm.generate(prompts, greedy(1), pattern)
    assert orders == 2 * [[0, 5, 1, 6, 2, 7, 3, 8, 4, 9]]


def test_a_change_to_a_class_attribute_counts():
    class Base(lcattn.Pattern):
        width = 3

    class Mine(Base):
        def keys(self, grid):
            return [Band(farthest=self.width)]

    (q, k, _), pattern = draw(0, 1, 1, 9), Mine()
    before = pattern.as_it_stands()
    assert lcattn.attention_mask(q, k, pattern, backend="xla")[0, 0].sum() == 3
    Base.width = 5
    assert lcattn.attention_mask(q, k, pattern, backend="xla")[0, 0].sum() == 5
    assert before.as_it_stands().cache_key() != before.cache_key()


def test_only_a_batch_reads_all_that_a_pattern_names(monkeypatch):
    """A global that it names may be a whole model."""
    monkeypatch.setattr(checksum, "checksum", None)
    processor, prompt = shared_llm("qwen3")._processor, np.array(random_prompt(600))

    def hashes(width):
        policy = processor.policy(lcattn.Mixed(own := Shape(1, width), own))
        return processor.to_generate(prompt, greedy(1), policy)[0].plan.page_hashes

    assert hashes(5) == hashes(5) != hashes(6)


def test_other_arrays_compile_nothing(compilations):
    q, k, v = draw(4, 1, 8, 300)
    lcattn.attention(q, k, v, Strided([1], 9), backend="xla")
    compilations.clear()
    lcattn.attention(q, k, v, Strided([2], 9), backend="xla")
    assert not compilations


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (lambda: Band(), "return a list"),
        (lambda: [], "one or more"),
        (lambda: [[0.5]], "as integers"),
        (lambda: [np.zeros((3, 1, 1), int)], r"here \[1, 4, 1, 'n'\]"),
        (lambda: [Band(nearest=-1)], "nearest=-1 must be 0 or more"),
    ],
)
def test_a_bad_hook_is_named(keys, message):
    kind = type("Mine", (lcattn.Pattern,), {"keys": lambda self, grid: keys()})
    with pytest.raises(ValueError, match=message):
        lcattn.attention(*draw(0, 1, 4, 4), kind(), backend="xla")
    with pytest.raises(ValueError, match="give it a method keys"):
        type("Empty", (lcattn.Pattern,), {})()


def test_a_class_that_is_already_a_pytree():
    @jax.tree_util.register_static
    @dataclasses.dataclass(frozen=True)
    class Window(lcattn.Pattern):
        def keys(self, grid):
            return [Band(farthest=3)]

    assert lcattn.attention_mask(*draw(0, 1, 1, 9)[:2], Window(), backend="xla")[0, 0].sum() == 3


def test_a_pattern_for_each_layer_is_followed_by_the_decoder_as_by_the_llm():
    class ByLayer(Shape):
        def for_layer(self, layer):
            return lcattn.AShape(1, 2) if layer else lcattn.Dense()

    llm, prompt, pattern = shared_llm("qwen3"), random_prompt(40), ByLayer(1, 99)
    own = llm.model.score(np.array([prompt]), pattern=pattern, backend="xla")[0]
    np.testing.assert_allclose(own, llm.score(prompt, pattern=pattern), atol=1e-4)
    assert np.abs(own - llm.score(prompt)).max() > 0.01
