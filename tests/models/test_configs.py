"""Reading `config.json` and pattern files."""

import json

import numpy as np
import pytest
from support import FIXTURES, PUBLISHED, needs_published

import lcattn
from lcattn.attn.paged.spec import CacheSpec
from lcattn.engine.config import EngineConfig
from lcattn.engine.frontend.params import Sampling
from lcattn.engine.memory import prediction
from lcattn.engine.scheduler.policy import Policy
from lcattn.models import ModelConfig
from lcattn.models.decoder import cache_specs
from lcattn.models.sharding import Shards

BASE = {
    "model_type": "qwen2",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 32768,
}


def read(**fields):
    return ModelConfig.from_dict(BASE | fields)


def published(name, file="config.json"):
    return json.loads((PUBLISHED / "configs" / name / file).read_text())


@pytest.mark.parametrize("block", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_yarn_in_every_spelling(block, key):
    config = read(
        rope_theta=1e6,
        **{block: {key: "yarn", "factor": 4, "original_max_position_embeddings": 32768}},
    )
    assert (config.rope.theta, config.rope.scaling.factor, config.max_position) == (1e6, 4, 131072)
    assert config.rope.gain == pytest.approx(1.13863, abs=1e-5)


def test_a_yarn_block_added_to_a_transformers_5_config():
    config = read(
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        rope_scaling={"type": "yarn", "factor": 4},
    )
    assert (config.rope.theta, config.rope.scaling.factor) == (1e6, 4)


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({"sliding_window": 8, "max_window_layers": 0}, (None, None)),
        ({"sliding_window": 8, "max_window_layers": 1, "use_sliding_window": True}, (None, 8)),
        ({"sliding_window": 8, "max_window_layers": 70, "use_sliding_window": True}, (None, None)),
        ({"sliding_window": 8, "model_type": "mistral", "num_key_value_heads": 2}, (8, 8)),
    ],
)
def test_window_rules(fields, windows):
    assert read(**fields).windows == windows


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "alpha": 3}}, "has alpha"),
        ({"rope_scaling": {"type": "linear"}}, "linear RoPE: factor=None"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"num_local_experts": 8}, "mixture of experts"),
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"num_key_value_heads": 3}, "4 query heads must be a multiple of 3"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"tie_word_embeddings": "false"}, "must be true or false"),
        ({"dual_chunk_attention_config": {"sparse_attention_last_q": 32}}, "last_q=32"),
    ],
)
def test_unsupported_configs_are_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        read(**fields)


@needs_published
def test_every_published_config_is_understood():
    names = (path.parent.name for path in (PUBLISHED / "configs").glob("*/config.json"))
    configs = {name: ModelConfig.from_dict(published(name)) for name in names}
    assert [name for name, config in configs.items() if any(config.windows)] == ["Mistral-7B-v0.1"]
    assert {config.rope.theta for name, config in configs.items() if name.startswith("v5-")} == {
        1e6
    }
    assert configs["Qwen3-4B-2507"].head_dim == configs["Mistral-Nemo-Base-2407"].head_dim == 128
    assert configs["Qwen2.5-7B-Instruct-YaRN.COMPOSITE"].max_position == 131072
    assert configs["Llama-3.1-8B"].num_parameters == 8_030_261_248
    assert (
        cache_specs(configs["Mistral-7B-v0.1"])
        == (CacheSpec(num_heads=8, head_dim=128, window=4096),) * 32
    )

    million = configs["Qwen2.5-7B-Instruct-1M.COMPOSITE"]
    assert million.num_parameters == 7_615_616_512
    assert million.dual_chunk == lcattn.DualChunk(262144, 8192, 262144)
    policy = Policy.choose(million, "auto", "auto", None)
    layout = prediction.fit(
        EngineConfig(
            policy=policy, shards=Shards(million), cache_specs=cache_specs(million), on_gpu=True
        ),
        9000,
        20 * 2**30,
    )
    assert 9000 * 57344 <= layout.cache_bytes < 9600 * 57344
    assert Policy.choose(million, "auto", "off", None).max_length == 262144


@needs_published
def test_a_published_generation_config():
    sampling = Sampling.from_generation_config(
        published("Qwen2.5-7B-Instruct", "generation_config.json")
    )
    assert sampling == Sampling(temperature=0.7, top_p=0.8, top_k=20, repetition_penalty=1.05)


def test_a_generation_field_that_is_not_applied_is_named():
    with pytest.warns(UserWarning, match="num_beams"):
        assert (
            Sampling.from_generation_config({"num_beams": 4, "temperature": 0.5}).temperature == 0
        )


@needs_published
@pytest.mark.parametrize(("pattern", "layers", "heads"), [("Qwen*", 28, 28), ("Phi*", 32, 32)])
def test_published_pattern_files_load_and_save(tmp_path, pattern, layers, heads):
    (path,) = (PUBLISHED / "patterns").glob(pattern)
    patterns = lcattn.load_patterns(path)
    patterns.check_model(layers, heads)
    patterns.save(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(path.read_text())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_heads_are_read_by_number_in_any_encoding(tmp_path, encoding):
    layers = [{"1": ["stream_llm", 0, 1, 0.5], "0": ["stream_llm", 2, 1, 0.5]}]
    (tmp_path / "p.json").write_text(json.dumps(layers, indent=1), encoding, newline="\r\n")
    q = np.ones((1, 5, 2, 8), np.float32)
    mask = lcattn.attention_mask(q, q, lcattn.load_patterns(tmp_path / "p.json")[0], backend="xla")
    assert mask[0, :, 4].tolist() == [[1, 1, 0, 0, 1], [0, 0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[{", "not valid JSON"),
        ("{}", "must hold a JSON list"),
        ('[{"1": ["stream_llm", 1, 1, 1]}]', 'layer 0 has no head "0"'),
        ('[{"0": ["dilated", 1, 1, 1]}]', "layer 0, head 0 is .*dilated"),
        ('[{"0": ["stream_llm", 1, -4, 1]}]', "head 0: second budget=-4"),
        (
            '[{"0": ["stream_llm", 1, 1, 1]}]',
            "1 layers of 1 heads, but the model has 2 layers of 4",
        ),
    ],
)
def test_bad_pattern_files_are_refused(tmp_path, text, message):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        lcattn.LLM(FIXTURES / "qwen2", pattern=lcattn.load_patterns(tmp_path / "p.json"))
