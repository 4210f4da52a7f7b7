"""What releases promise: the names that the manual shows, and the files that they wrote."""

import functools
import inspect
import operator
import shutil
import sys

import pytest
import typer.main
from support import FIXTURES, Recent, expected, greedy, load, read_lines, write_lines

import lcattn
from lcattn.attn.positions.rope import YarnScaling
from lcattn.cli.main import app

FLAGS = """
    --allow-special-tokens --api-key --attention --backend --chat-template-kwargs
    --context-parallel --coordinator --data-parallel --data-parallel-size
    --default-chat-template-kwargs --depths --deterministic --devices --dtype --dual-chunk
    --format --head --head-dim --host --input --json --keep-field --kv-cache-dtype --length
    --lengths --logit-bias --logprobs --max-model-len --max-num-batched-tokens --max-tokens
    --memory-gib --model --n --num-processes --output --patterns --port --prefill-step
    --process-id --prompt --prompt-file --quantization --raw --reasoning-parser --recall
    --revision --seed --served-model-name --tasks --tensor-parallel --tensor-parallel-size
    --text-file --tokenizer --tool-call-parser --tools --top-k --trials
"""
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


CALLS = {  # The arguments before a `*` may be given by position.
    "attention": "q k v pattern * rope dual_chunk causal q_lens kv_lens segment_ids scale soft_cap "
    "return_lse backend",
    "attention_mask": "q k pattern * rope dual_chunk causal q_lens kv_lens backend",
    "merge_states": "outs lses",
    "flax_attention": "pattern * causal",
    "choose_backend": "dtype head_dim backend",
    "SlidingWindow": "window sinks",
    "AShape": "initial local",
    "VerticalSlash": "verticals slashes",
    "BlockSparse": "top_k block_size",
    "Adaptive": "recall max_density",
    "Lines": "columns offsets",
    "Blocks": "indices block_size",
    "Band": "* first_key key_limit nearest farthest",
    "DualChunk": "chunk_size local_size original_max_position",
    "LLM": "model * revision tokenizer dtype quantization kv_cache_dtype pattern dual_chunk "
    "max_model_len prefill_step tensor_parallel context_parallel data_parallel deterministic "
    "backend progress",
    "LLM.generate": "self prompts params pattern",
    "LLM.chat": "self messages params pattern * tools chat_template_kwargs allow_special_tokens",
    "LLM.stream": "self prompt params",
    "LLM.score": "self prompt pattern",
    "LLM.score_continuations": "self context continuations",
    "LLM.analyze": "self prompt pattern",
    "LLM.qkv": "self prompt layer",
    "LLM.save": "self folder format",
    "SamplingParams": "* max_tokens temperature top_p top_k repetition_penalty seed stop n "
    "logprobs min_p presence_penalty frequency_penalty logit_bias stop_token_ids ignore_eos "
    "json_schema regex",
    "Result": "* text token_ids finish_reason prompt_tokens cached_tokens pattern backend density "
    "estimated_recall logprobs top_logprobs",
    "run_batch": "input output model params * raw keep_fields",
    "models.Attention.__init__": "self config layer * rngs",
    "models.Decoder.score": "self tokens * pattern lens segment_ids remat",
    "models.register_family": "model_type * like read_config names layer decoder",
}


@pytest.mark.parametrize("name", CALLS)
def test_the_calls_that_the_manual_shows(name):
    arguments = list(inspect.signature(operator.attrgetter(name)(lcattn)).parameters)
    by_position, _, by_name = map(str.split, CALLS[name].partition("*"))
    assert arguments[: len(by_position)] == by_position
    assert set(by_name) <= set(arguments)


def test_the_flags_that_the_manual_shows():
    def flags_of(command):
        inner = getattr(command, "commands", {}).values()
        return {flag for x in command.params for flag in x.opts}.union(*map(flags_of, inner))

    assert set(FLAGS.split()) <= flags_of(typer.main.get_command(app))


@pytest.mark.parametrize(
    ("name", "changes"), [*((x, {}) for x in JOBS), ("adaptive", {"pattern": "adaptive:0.95"})]
)
def test_a_batch_output_of_format_version_1_resumes(name, changes, tmp_path):
    output = shutil.copy(BATCH / f"{name}.jsonl", tmp_path)
    options = {"backend": "xla"} | JOBS[name] | changes
    summary = lcattn.run_batch(BATCH / "in.jsonl", output, FIXTURES / "qwen3", **options)
    assert (summary.resumed, summary.answered, summary.failed) == (2, 0, 0)


@pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="the checksum is of 3.12's bytecode")
def test_one_with_a_users_pattern_resumes_under_that_pattern_alone(tmp_path):
    output = shutil.copy(BATCH / "own-pattern.jsonl", tmp_path)
    job = functools.partial(
        lcattn.run_batch, BATCH / "in.jsonl", output, FIXTURES / "qwen3", backend="xla"
    )
    assert job(pattern=Recent(3)).resumed == 2
    with pytest.raises(ValueError, match="pattern was Recent"):
        job(pattern=Recent(4))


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


def test_a_batch_output_of_format_version_2_resumes(tmp_path):
    output = shutil.copy(FIXTURES / "batch-v2.jsonl", tmp_path)
    assert {x["lcattn"]["version"] for x in read_lines(FIXTURES / "batch-v2.jsonl")} == {2}
    summary = lcattn.run_batch(BATCH / "in.jsonl", output, FIXTURES / "qwen3", backend="xla")
    assert (summary.resumed, summary.answered) == (2, 0)
