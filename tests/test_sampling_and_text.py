"""The sampler's distribution, and the text stream."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lcattn.engine.detokenizer import Detokenizer
from lcattn.engine.params import Sampling
from lcattn.engine.sampling import Needs, SamplingMetadata, sample

PROBABILITIES = np.array([0.15, 0.5, 0.05, 0.3])


def draw(logits, n, first_seed=0, **fields):
    rows = [Sampling(**{"temperature": 1} | fields, seed=first_seed + row // 2) for row in range(n)]
    metadata = SamplingMetadata.stack(rows, np.arange(n) % 2)
    logits = np.tile(np.float32(logits), (n, 1))
    return np.asarray(jax.jit(sample, static_argnums=2)(logits, metadata, Needs.of(rows)))


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-40}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0.15, 0.5, 0, 0.3]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.7}, [0, 0.5, 0, 0.3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_definition(fields, weights):
    n = 8000
    drawn = draw(np.log(PROBABILITIES), n, **fields)
    shares, want = np.bincount(drawn, minlength=4) / n, np.array(weights) / np.sum(weights)
    np.testing.assert_allclose(shares, want, atol=0.02)
    assert not shares[want == 0].any()


def stream(pieces, stop=()):
    """Streams tokens that stand for the byte strings `pieces`."""
    text = Detokenizer(
        lambda ids: b"".join(pieces[n] for n in ids).decode(errors="replace"), [], stop
    )
    for token in range(len(pieces)):
        if not text.stopped:
            text.add(token)
    text.close()
    return text


def test_an_emoji_in_four_tokens():
    parts = [bytes([byte]) for byte in "🦜".encode()]
    assert stream([b"a", *parts, b"b"]).pieces == ["a", "🦜", "b"]
    assert stream([b"a", *parts[:3]]).pieces == ["a"]


def test_no_part_of_a_split_stop_string_is_streamed():
    assert stream([b"go S", b"T", b"O", b"P!"], ["STOP"]).pieces == ["go "]
    assert stream([b"go S", b"T", b"A", b"S"], ["STOP"]).pieces == ["go ", "STA", "S"]


def test_the_earliest_of_two_stop_strings_wins():
    assert stream([b"one two three"], ["three", "two"]).pieces == ["one "]


def test_a_stop_string_before_half_a_character_ends_the_text():
    assert stream([b"a.\xf0", b"\x9f", b"\xa6\x9c"], ["."]).pieces == ["a"]


@settings(max_examples=200)
@given(
    st.text("ab é🦜", max_size=20),
    st.text("ab🦜", min_size=1, max_size=3),
    st.sets(st.integers(1, 80)),
)
def test_any_split_gives_the_text_up_to_the_stop(text, stop, cuts):
    data = text.encode()
    edges = [0, *sorted(cuts), 81]
    result = stream([data[a:b] for a, b in itertools.pairwise(edges)], [stop])
    assert ("".join(result.pieces), result.stopped) == (text.split(stop)[0], stop in text)
