"""A folder with only Mistral's `tekken.json`, against Mistral's own library."""

import importlib.resources
import shutil

import pytest
from support import ROOT, copy_model

from lcattn.checkpoints.checkpoint import Checkpoint

pytest.importorskip("mistral_common")

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer


@pytest.mark.slow
def test_text_and_chat_get_mistrals_ids(tmp_path):
    folder = copy_model("current/ministral3", tmp_path / "model")
    shutil.copy(
        importlib.resources.files("mistral_common") / "data/tekken_240911.json",
        folder / "tekken.json",
    )
    checkpoint, theirs = Checkpoint.open(folder), MistralTokenizer.from_file(folder / "tekken.json")
    ours, plain = checkpoint.tokenizer, theirs.instruct_tokenizer.tokenizer
    for text in ((ROOT / "docs/python.md").read_text(), "Ça va? 北京 🙂 it's 1234\r\n\n  x/y\t"):
        assert (ids := ours.encode(text)) == plain.encode(text, bos=True, eos=False)
        assert b"".join(map(ours.token_bytes, ids[1:])).decode() == text
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": f"{role} says [INST]"} for role in roles]
    want = theirs.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
    assert ours.apply_chat_template(messages) == want
    assert checkpoint.eos_ids == (plain.eos_id,) and "tekken.json" in checkpoint.companions()
