"""Tokens to text, and the files that a tokenizer comes in."""

import dataclasses
import itertools

import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from support import WIDE, copy_model, edit_json, greedy, load
from vocabularies import byte_fallback, byte_level

import lcattn
from lcattn.checkpoints.text.tokenizer import Tokenizer
from lcattn.engine.frontend.detokenizer import Detokenizer

START, END = 258, 259
ALPHABET = "ab ok\né中文🦜👩\u200d\ufffd"


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(request.param(tmp_path_factory.mktemp("tokenizer")))


def stream(tokenizer, ids, stop=(), before=()):
    text = Detokenizer(tokenizer, before, stop)
    for token in ids:
        if not text.stopped:
            text.add(token)
    text.close()
    return text


@pytest.fixture
def pieces_of(tmp_path):
    """Streams tokens that stand for some byte strings."""

    def pieces_of(pieces, stop=()):
        words = sorted({piece for piece in pieces if len(piece) > 1})
        ids = [piece[0] if len(piece) == 1 else 260 + words.index(piece) for piece in pieces]
        return stream(Tokenizer(byte_level(tmp_path, words)), ids, stop).pieces

    return pieces_of


def test_an_emoji_in_four_tokens(pieces_of):
    parts = [bytes([byte]) for byte in "🦜".encode()]
    assert pieces_of([b"a", *parts, b"b"]) == ["a", "🦜", "b"]
    assert pieces_of([b"a", *parts[:3]]) == ["a"]


def test_no_part_of_a_split_stop_string_is_streamed(pieces_of):
    assert pieces_of([b"go S", b"T", b"O", b"P!"], ["STOP"]) == ["go "]
    assert pieces_of([b"go S", b"T", b"A", b"S"], ["STOP"]) == ["go ", "STA", "S"]


def test_the_earliest_of_two_stop_strings_wins(pieces_of):
    assert pieces_of([b"one two three"], ["three", "two"]) == ["one "]


def test_a_stop_string_before_half_a_character_ends_the_text(pieces_of):
    assert pieces_of([b"a.\xf0", b"\x9f", b"\xa6\x9c"], ["."]) == ["a"]


def test_any_split_gives_the_text_up_to_the_stop(pieces_of):
    @settings(max_examples=100)
    @given(
        st.text("ab é🦜", max_size=20),
        st.text("ab🦜", min_size=1, max_size=3),
        st.sets(st.integers(1, 80)),
    )
    def check(text, stop, cuts):
        pieces = [text.encode()[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), 81])]
        assert "".join(pieces_of(list(filter(None, pieces)), [stop])) == text.split(stop)[0]

    check()


@settings(max_examples=200)
@given(st.text(ALPHABET, min_size=1, max_size=12) | st.text(min_size=1, max_size=12))
def test_text_split_at_every_token_streams_to_the_tokenizers_own(tokenizer, text):
    ids = tokenizer.encode(tokenizer.as_text(text))
    whole = tokenizer.decode(ids)
    for cut in range(len(ids)):
        prompt = "".join(stream(tokenizer, ids[:cut]).pieces)
        assert prompt + "".join(stream(tokenizer, ids[cut:], before=ids[:cut]).pieces) == whole


def test_decoding_does_not_start_inside_a_character(tokenizer):
    prompt = tokenizer.encode("🦜🦜\n")
    answer = tokenizer.encode("🦜🦜\né ok")[len(prompt) :]
    assert "".join(stream(tokenizer, answer, before=prompt).pieces) == "é ok"


def test_a_real_replacement_character_is_kept(tokenizer):
    first, ids = tokenizer.encode("a"), tokenizer.encode("a ok\ufffd")
    assert "".join(stream(tokenizer, ids[len(first) :], before=first).pieces) == " ok\ufffd"


@pytest.mark.parametrize(
    ("stop", "text", "stopped"),
    [
        ("<|start|>", "a", True),
        ("<|end|>b", "ab", True),
        ("<|start|>a", "abb", False),
        ("|", "abb", False),
    ],
)
def test_a_stop_string_may_hold_special_tokens(tokenizer, stop, text, stopped):
    result = stream(tokenizer, [ord("a"), START, ord("b"), END, ord("b")], [stop])
    assert ("".join(result.pieces), result.stopped) == (text, stopped)


def test_a_chat_answer_has_no_leading_space_and_a_continuation_does(tmp_path):
    folder = byte_fallback(tmp_path / "tokenizer", chat_template="{{ messages[0].content }}")
    config = dataclasses.replace(WIDE, vocab_size=268)
    llm = load(lcattn.models.Decoder(config, rngs=nnx.Rngs(0)), tokenizer=folder)
    params = greedy(2, logit_bias={llm.tokenizer.encode("ok")[0]: 100})
    messages = [{"role": "user", "content": "a"}]
    assert llm.generate("a", params)[0].text == " ok ok"
    assert llm.chat(messages, params)[0].text == "".join(llm.stream(messages, params)) == "ok ok"
    llm.save(tmp_path / "saved")
    assert load(tmp_path / "saved").chat(messages, params)[0].text == "ok ok"


@pytest.mark.parametrize(
    "config",
    [
        {"eos_token": "<|eot|>"},
        {"eos_token": "<|eot|>", "added_tokens_decoder": {"260": {"content": "<|eot|>"}}},
        {"eos_token": {"content": "<|eot|>"}, "additional_special_tokens": ["<|eot|>", "<x>"]},
    ],
)
def test_an_end_token_that_only_the_config_lists(tmp_path, config):
    tokenizer = Tokenizer(byte_level(tmp_path, **config))
    assert (tokenizer.encode("a<|eot|>"), tokenizer.eos_ids) == ([97, 260], [260])
    assert tokenizer.decode([97, 260], skip_special_tokens=True) == "a"


@pytest.mark.parametrize("files", [("vocab.json", "merges.txt"), ("tokenizer.model",)])
def test_older_tokenizer_files_get_the_way_to_convert(tmp_path, files):
    folder = copy_model("qwen3", tmp_path / "model")
    for name in files:
        edit_json(folder / name)
    with pytest.raises(ValueError, match=f"{files[0]}.*save_pretrained"):
        load(folder).generate("Hi")
    with pytest.raises(ValueError, match="save_pretrained"):
        load("qwen3", tokenizer=folder)
