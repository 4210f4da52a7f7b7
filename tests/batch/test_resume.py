"""A rerun goes on when nothing that matters has changed, and only then."""

import datetime
import json
import os
import shutil

import httpx
import huggingface_hub
import pytest
import safetensors.numpy
from huggingface_hub.errors import HfHubHTTPError
from support import (
    EARLIER_JOB,
    FIXTURES,
    copy_model,
    earlier_model,
    edit_json,
    greedy,
    load,
    read_lines,
    write_lines,
)

import lcattn
from lcattn.checkpoints.checkpoint import Checkpoint

BATCH = FIXTURES / "batch-v1"
ONE, TWO = {"prompt": [1, 2, 3]}, {"prompt": [4, 5]}


@pytest.fixture
def job(tmp_path):
    def job(model, lines, **options):
        source = write_lines(tmp_path / "in", lines)
        return lcattn.run_batch(
            source, tmp_path / "out", model, greedy(2), backend="xla", **options
        )

    return job


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub of one model. `hub(commit)` adds a commit, and returns the folder of its files."""
    commits = {}

    def snapshot_download(repo, *, revision, allow_patterns, **_):
        commit = revision or list(commits)[-1]
        (folder := tmp_path / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for path in commits[commit].glob(pattern):
                shutil.copy(path, folder)
        return str(folder)

    def add(commit):
        commits[commit] = copy_model("qwen3", tmp_path / commit)
        return commits[commit]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return add


def tensors_of(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: x for path in files for name, x in safetensors.numpy.load_file(path).items()}


def test_one_value_of_any_tensor_makes_another_model(job, tmp_path):
    folder = copy_model("qwen2", tmp_path / "model")
    job(folder, [ONE])
    tensors, path = tensors_of(folder), folder / "model.safetensors"
    seen = {Checkpoint.open(folder).fingerprint(False)}
    for name, tensor in tensors.items():
        (changed := tensor.copy()).flat[-1] *= -1
        safetensors.numpy.save_file(tensors | {name: changed}, path)
        seen.add(Checkpoint.open(folder).fingerprint(False))
    assert len(seen) == len(tensors) + 1
    with pytest.raises(ValueError, match="its config or a tensor differs"):
        job(folder, [ONE, TWO])
    safetensors.numpy.save_file(tensors, path, metadata={"saved": "again"})
    edit_json(folder / "config.json", transformers_version="9")
    assert job(folder, [ONE, TWO]).resumed == 1


def test_a_hub_commit_that_leaves_the_model_alone(job, hub):
    first = hub("a" * 40)
    job("some/model", [ONE])
    (hub("b" * 40) / "README.md").write_text("Better words")
    assert job("some/model", [ONE, TWO]).resumed == 1
    assert job(first, [ONE, TWO]).resumed == 2
    edit_json(hub("c" * 40) / "config.json", rms_norm_eps=0.1)
    with pytest.raises(ValueError, match="model was"):
        job("some/model", [ONE, TWO])
    assert job("some/model", [ONE, TWO], revision="b" * 40).resumed == 2


def test_a_hub_id_and_its_folder_choose_the_same_weights(hub):
    folder = hub("a" * 40)
    safetensors.numpy.save_file(tensors_of(folder), folder / "model.safetensors")
    for model in ("some/model", folder):
        assert [x.name for x in Checkpoint.open(model).weight_files(False)] == ["model.safetensors"]
    with pytest.raises(ValueError, match="is a folder"):
        load(folder, revision="main")


def test_a_mirror_that_cannot_list_the_commit_it_names_for_a_branch(hub, monkeypatch):
    hub(commit := "a" * 40)
    download = huggingface_hub.snapshot_download

    def by_commit_only(repo, *, revision, **options):
        if revision != commit:
            request = httpx.Request("GET", f"http://localhost/api/models/{repo}/tree/{'f' * 40}")
            raise HfHubHTTPError("404", response=httpx.Response(404, request=request))
        return download(repo, revision=revision, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", by_commit_only)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name, **__: f"snapshots/{commit}/{name}"
    )
    checkpoint = Checkpoint.open("some/model")
    assert checkpoint.folder.name == commit and len(checkpoint.weight_files(False)) == 3


def test_a_job_keeps_its_date_past_midnight(job, model, tmp_path, monkeypatch):
    template = "{{ 'a' * (strftime_now('%d') | int) }}{{ messages[0].content }}"
    edit_json(model / "tokenizer_config.json", chat_template=template)
    job(model, [{"prompt": "a"}])

    class Later(datetime.datetime):
        @classmethod
        def now(cls):
            return super().now() + datetime.timedelta(days=1)

    monkeypatch.setattr(datetime, "datetime", Later)
    summary = job(model, [{"prompt": "a"}, {"prompt": "b"}])
    first, second = read_lines(tmp_path / "out")
    assert (summary.resumed, summary.answered) == (1, 1)
    assert first["prompt_tokens"] == second["prompt_tokens"]


def test_an_output_of_the_first_release_resumes_where_its_hashes_differ(tmp_path):
    """It was written on 26 December 2026."""
    model = earlier_model(tmp_path)
    output = shutil.copy(BATCH / "text.jsonl", tmp_path)
    os.utime(output, (0, datetime.datetime(2026, 12, 29).timestamp()))

    def job(lines):
        source = write_lines(tmp_path / "in", lines)
        return lcattn.run_batch(source, output, model, backend="xla", prefill_step=512)

    for resumed in (len(EARLIER_JOB), len(EARLIER_JOB) + 1):
        summary = job([*EARLIER_JOB, {"prompt": "New"}])
        assert (summary.resumed, summary.failed) == (resumed, 0)
    with pytest.raises(ValueError, match="another prompt"):
        job([{"prompt": "Other</s>"}, *EARLIER_JOB[1:], {"prompt": "New"}])


def test_an_output_of_the_first_release_resumes_past_a_hub_commit(hub, tmp_path):
    output = shutil.copy(BATCH / "hub.jsonl", tmp_path)

    def job():
        return lcattn.run_batch(BATCH / "in.jsonl", output, "some/model", backend="xla")

    hub("a" * 40)
    assert job().resumed == 2
    hub("b" * 40)
    assert job().resumed == 2
    edit_json(hub("c" * 40) / "config.json", rms_norm_eps=0.1)
    with pytest.raises(ValueError, match="model was"):
        job()


def test_an_output_with_a_start_time_resumes(tmp_path):
    output = shutil.copy(BATCH / "started.jsonl", tmp_path)
    assert "started" in json.loads((BATCH / "started.jsonl").read_text().splitlines()[0])["lcattn"]
    assert (
        lcattn.run_batch(BATCH / "in.jsonl", output, FIXTURES / "qwen3", backend="xla").resumed == 2
    )
