"""Mistakes and accidents each get one plain message, and logs stay readable."""

import io
import subprocess
import sys
import time
from unittest import mock

import jax
import numpy as np
import pytest
from flax import linen
from support import FIXTURES, ROOT, expected, greedy, load, process, shared_llm, write_lines
from vocabularies import byte_level

import lcattn
from lcattn import distributed, progress
from lcattn.analysis import figures

COMMAND = (
    "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
    "resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))\n"
    "from lcattn.cli.main import main; main()"
)


@pytest.mark.parametrize(
    "arguments",
    [
        ["batch", "--input=in", "--output=gs://bucket/x"],
        ["batch", "--input=gs://bucket/x", "--output=out"],
        ["convert", "--output=gs://bucket/x"],
        ["calibrate", "--text-file=in", "--output=gs://bucket/x"],
        ["eval", "needle", "--output=gs://bucket/x"],
        ["generate", "--prompt=a", "--model=gs://bucket/x"],
    ],
    ids=" ".join,
)
def test_a_url_is_not_a_path(run, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    status, _, err = run(*arguments)
    assert status == 2 and err.startswith("error: gs://bucket/x is a URL")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lcattn.LLM(None), "model=None must be a folder"),
        (lambda: lcattn.LLM(FIXTURES / "qwen3", tokenizer=5), "tokenizer=5 must be a folder"),
        (lambda: shared_llm("qwen3").save("s3://bucket/x"), "is a URL"),
        (lambda: shared_llm("qwen3").save(None), "None must be a path"),
        (lambda: shared_llm("qwen3").generate(np.array(1)), "prompts=1 must be"),
        (lambda: lcattn.run_batch("in", "https://host/x"), "is a URL"),
        (lambda: lcattn.load_patterns("~nobody-here/x"), "cannot read ~nobody-here/x"),
    ],
)
def test_mistakes_in_python(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_text_in_an_array(model):
    llm = load(model)
    for prompt in (np.array("hello"), np.array(["hello"])):
        assert llm.generate(prompt, greedy(2))[0].text == llm.generate("hello", greedy(2))[0].text


def test_slurm_outside_srun(run, monkeypatch):
    monkeypatch.delenv("SLURM_PROCID", raising=False)
    assert "start it with srun" in run("generate", "--prompt=a", "--coordinator=slurm")[2]


@pytest.mark.slow
@pytest.mark.parametrize("command", [["convert"], ["batch", "--input=in"]], ids=lambda x: x[0])
def test_a_write_that_fails_names_its_file(tmp_path, command):
    """A limit on the size of files stands in for a full disk."""
    write_lines(tmp_path / "in", [{"prompt": []}] * 9)
    arguments = ["-c", COMMAND, *command, "--model", FIXTURES / "qwen3", "--output=out"]
    done = subprocess.run(**process(*arguments, cache=tmp_path), cwd=tmp_path, capture_output=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1, done.stderr
    assert "cannot write" in done.stderr and "out: File too large" in done.stderr


@pytest.mark.slow
def test_an_answer_survives_an_output_encoding_that_lacks_it(tmp_path):
    folder = byte_level(tmp_path / "tokenizer")
    text = (folder / "tokenizer.json").read_text().replace('"0": 48', '"\\u4e2d": 48')
    (folder / "tokenizer.json").write_text(text)
    flags = ["--prompt=1", "--max-tokens=1", "--logit-bias=48=99", "--tokenizer", folder]
    command = ["-m", "lcattn", "generate", "--model", FIXTURES / "qwen3", *flags]
    done = subprocess.run(
        **process(*command, cache=tmp_path, PYTHONIOENCODING="cp1252"), capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, "\\u4e2d\n")


@pytest.mark.slow
def test_the_example_script_gives_one_message_for_another_jobs_output(tmp_path):
    batch = FIXTURES / "batch-v1"
    (tmp_path / "out").write_bytes((batch / "out.jsonl").read_bytes())
    script = [ROOT / "scripts" / "batch_generate.py", batch / "in.jsonl", tmp_path / "out"]
    done = subprocess.run(
        **process(*script, FIXTURES / "qwen2", cache=tmp_path), capture_output=True
    )
    assert done.returncode == 2 and done.stderr.count("\n") == 1
    assert "cannot be resumed" in done.stderr


def test_a_log_gets_occasional_plain_lines(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.1)
    started = time.monotonic()
    for _ in progress.progress_bar(True, range(100), desc="Work"):
        time.sleep(0.004)
    lines = log.getvalue().split("\n")[:-1]
    assert 1 <= len(lines) <= (time.monotonic() - started) / 0.1
    assert all(
        line.startswith("Work: ") and line.isprintable() and "|" not in line for line in lines
    )


def test_names_in_plots_are_plain_text():
    names = ["p$a_$.json", "_first"]
    settings = [{"name": x, "by_position": [2, 3], "found": [[1]]} for x in names]
    results = {"model": names[0], "settings": settings, "edges": [0, 4, 8], "trained_length": 8}
    results |= {"lengths": [8], "depths": [0], "trials": 1}
    for picture in (figures.needle(results), figures.perplexity(results)):
        assert picture._repr_png_()  # As math, the first name does not parse.
    assert len(picture.axes[0].get_legend().get_texts()) == 2


@pytest.mark.parametrize(("head_dim", "halving_helps"), [(64, True), (16, False)])
def test_inspect_names_settings_that_would_fit(run, tmp_path, head_dim, halving_helps):
    """The kernels pad heads of 16 to 64, so their cache is larger in bfloat16."""
    sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 12}
    sizes |= {"layer_types": None, "max_position_embeddings": 2**24 // head_dim}
    config = expected("qwen3", "config.json") | sizes | {"head_dim": head_dim}
    write_lines(tmp_path / "config.json", [config])
    command = ["inspect", "--model", tmp_path, "--memory-gib=12"]
    out = run(*command)[1]
    assert "does not fit" in out and "use 2 GPUs" in out
    longest = out.split("stay within ")[1].split()[0].replace(",", "")
    for flag in ("--tensor-parallel=2", f"--max-model-len={longest}"):
        assert "; fits in" in run(*command, flag)[1]
    fits = "; fits in" in run(*command, "--dtype=bfloat16")[1]
    assert fits == ("dtype bfloat16" in out) == halving_helps


@pytest.mark.parametrize(("visible", "own"), [("3", [0]), ("0,1,2,3", None)])
def test_a_slurm_task_takes_the_gpu_that_it_sees(monkeypatch, visible, own):
    monkeypatch.setenv("SLURM_PROCID", "3")
    with pytest.raises(ValueError, match="SLURM_JOB_ID; start it with srun"):
        distributed.join("slurm", None, None)
    for name in ("JOB_ID", "STEP_NODELIST", "NTASKS", "LOCALID"):
        monkeypatch.setenv(f"SLURM_{name}", "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("jax.distributed.initialize", initialize := mock.Mock())
    distributed.join("slurm", None, None)
    assert initialize.call_args.kwargs["local_device_ids"] == own


def test_linen_cannot_drop_a_mask():
    layer = linen.MultiHeadDotProductAttention(2, attention_fn=lcattn.attention)
    with pytest.raises(ValueError, match="takes no mask"):
        layer.init(jax.random.key(0), np.ones((1, 4, 8), np.float32), mask=np.ones((1, 1, 4, 4)))


def test_a_question_about_a_document(run, model, tmp_path):
    (tmp_path / "book").write_text("A book")
    flags = ["--prompt", "Why?", "--max-tokens=1", "--backend=xla"]
    assert "--context-file" in run("generate", model, "--prompt-file", tmp_path / "book", *flags)[2]
    assert run("generate", model, "--context-file", tmp_path / "book", *flags)[2].startswith(
        "13 tokens in"
    )


@pytest.mark.slow
def test_a_damaged_program_is_replaced_once(model, tmp_path):
    command = process(
        "-m", "lcattn", "generate", model, "--prompt=a", "--max-tokens=1", cache=tmp_path
    )

    def warns():
        return "warning" in subprocess.run(**command, capture_output=True, check=True).stderr

    assert not warns()
    next((tmp_path / "lcattn/jax").glob("jit_run_layers*")).write_bytes(b"cut")
    assert [warns(), warns()] == [True, False]
