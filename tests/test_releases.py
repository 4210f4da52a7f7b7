"""What earlier releases promised: their interface, and the files that they wrote."""

import json
import shutil

import interface
import pytest
from support import FIXTURES, expected, greedy, load, read_lines, write_lines

import lcattn
from lcattn.attn.positions.rope import YarnScaling

BATCH = FIXTURES / "batch-v1"
HEADS = {str(n): ["vertical_and_slash", 30 + n, 100, 1] for n in range(4)}
JOBS = {
    "out": {},
    "window": {"pattern": lcattn.SlidingWindow(8, 2)},
    "a-shape": {"pattern": lcattn.AShape()},
    "block-sparse": {"pattern": lcattn.BlockSparse()},
    "adaptive": {"pattern": lcattn.Adaptive(), "deterministic": True},
    "lines": {"pattern": lcattn.Lines([[1]] * 4, [[2]] * 4)},
    "vertical-slash": {"pattern": "vertical-slash", "dual_chunk": "600,88", "prefill_step": 512},
    "pattern-file": {"pattern": lcattn.PatternSet([HEADS] * 2), "prefill_step": 512},
}


def test_every_released_call_still_works():
    now = interface.current()
    for name, released in json.loads(interface.RELEASED.read_text()).items():
        assert name in now
        by_position = [x for x in released if not x.startswith("*")]
        assert now[name][: len(by_position)] == by_position, name
        assert set(released) <= set(now[name]), name
        assert all("=" in x for x in set(now[name]) - set(released)), name


@pytest.mark.parametrize("name", JOBS)
def test_a_batch_output_of_format_version_1_resumes(name, tmp_path):
    output = shutil.copy(BATCH / f"{name}.jsonl", tmp_path)
    options = {"backend": "xla"} | JOBS[name]
    summary = lcattn.run_batch(BATCH / "in.jsonl", output, FIXTURES / "qwen3", **options)
    assert (summary.resumed, summary.answered, summary.failed) == (2, 0, 0)


def test_fields_that_the_first_release_took_as_off_still_resume(tmp_path):
    first, second = read_lines(BATCH / "in.jsonl")
    second["body"] |= {"n": 1, "logprobs": 0, "presence_penalty": 0, "logit_bias": {}, "best_of": 1}
    source = write_lines(tmp_path / "in", [first, second])
    output = shutil.copy(BATCH / "out.jsonl", tmp_path)
    assert lcattn.run_batch(source, output, FIXTURES / "qwen3", backend="xla").resumed == 2


def test_an_orbax_folder_of_format_version_1_opens():
    want = expected("qwen3")
    assert load("orbax-v1").generate(want["prompt"], greedy(24))[0].token_ids == want["greedy"]


def test_the_config_saved_with_a_decoder_opens():
    config = lcattn.models.ModelConfig.from_dict(expected("own-config-v1", "config.json"))
    scaling = YarnScaling(factor=4, original_max_position=64, gain=1.1)
    assert config.rope == lcattn.Rope(500, scaling=scaling)
    assert (config.windows, config.dual_chunk) == ((None, 32), lcattn.DualChunk(48, 8, 64))
    assert (config.num_q_heads, config.num_kv_heads, config.dtype) == (4, 2, "bfloat16")
