"""`lcattn serve` as a process: its start, its end, and under load."""

import json
import signal
import socket
import subprocess
import time

import numpy as np
import pytest

pytest.importorskip("fastapi")  # A machine that runs only the GPU tests may lack it.

import httpx
import openai
from support import ROOT, greedy, needs_devices, process, random_prompt, shared_llm

from lcattn.cli import serve
from lcattn.engine.config import EngineArgs
from lcattn.engine.engine import Engine
from lcattn.server.app import Server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on /v1/completions


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--coordinator", "slurm"], "runs on one host"),
        (["--api-key", " "], "--api-key is empty"),
        (["--port", 70000], "--port=70000"),
        (["--reasoning-parser", "qwen3"], "must be 'think'"),
        (["--tool-call-parser", "xml"], "auto, hermes, mistral, llama3_json"),
        (["--tensor-parallel-size", 99], "tensor_parallel=99"),
        (["--model", "other"], "give one"),
    ],
)
def test_a_mistake_is_refused_at_the_start(run, byte_model, flags, message):
    status, _, error = run("serve", byte_model, "--port", 0, *flags)
    assert status == 2 and message in error


def test_a_port_in_use_is_refused(run, byte_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, error = run("serve", byte_model, "--port", taken.getsockname()[1])
    assert status == 2 and "choose another --host or --port" in error


def test_an_open_address_with_no_key_is_refused_and_a_failed_load_ends_it(
    run, byte_model, monkeypatch
):
    def fail(_):
        raise OSError("a torn file")

    monkeypatch.setattr(serve, "_configure_process", lambda: None)
    monkeypatch.setattr(Engine, "load_to_serve", fail)
    assert run("serve", byte_model, "--port", 0)[::2] == (2, "error: a torn file\n")
    # This socket is never bound, so nothing listens beyond loopback.
    monkeypatch.setattr(serve, "_listen", lambda *_: socket.socket())
    monkeypatch.setattr(Server, "run", lambda *_: None)
    status, _, error = run("serve", byte_model)
    assert status == 2 and "anyone who can reach 0.0.0.0" in error and "--allow-anyone" in error
    for flags in (["--allow-anyone"], ["--api-key=a", "--api-key=b"]):
        assert run("serve", byte_model, *flags)[0] == 0


@pytest.mark.slow
def test_after_warming_up_no_usual_step_compiles_its_layers(byte_model):
    engine = Engine(byte_model, EngineArgs(max_model_len=2048, backend="xla", progress=False))
    engine.load_to_serve()
    engine.compile_ahead()

    def large_programs():
        keys = engine.replicas[0].runner.compiler._programs
        return {key for key in keys if key[0].__name__ in ("run_layers", "embed", "next_tokens")}

    known, lengths = large_programs(), [1900, 5, 300, 700, *range(1, 400, 5)]
    calls = [engine.processor.to_generate(random_array(n), greedy(3 + n % 20)) for n in lengths]
    for groups in (calls[:1], calls[1:2], calls[2:]):
        list(engine.run(groups))
    assert large_programs() == known and not any(x.error for call in calls for x in call)


def random_array(length):
    return np.int32(random_prompt(length, length))


@pytest.mark.slow
@needs_devices
def test_a_sharded_process_answers_the_client_and_drains_on_sigterm(byte_model, tmp_path):
    command = ["-m", "lcattn", "serve", byte_model, "--port=0", "-tp", 2, "--max-model-len=256"]
    started = process(*command, cache=tmp_path, JAX_NUM_CPU_DEVICES=2, LCATTN_API_KEY="sesame")
    llm, messages = shared_llm(byte_model), [{"role": "user", "content": "my diary"}]
    with subprocess.Popen(**started, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            client = openai.OpenAI(base_url=server.stdout.readline().split()[-1], api_key="sesame")
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()
            (listed,) = client.models.list()
            fields = {"model": client.models.retrieve(listed.id).id, "temperature": 0}
            chat = client.chat.completions.create(**fields, messages=messages, max_tokens=20)
            assert chat.choices[0].message.content == llm.chat(messages, greedy(20))[0].text
            fields |= {"prompt": "a", "max_tokens": 250, "extra_body": {"ignore_eos": True}}
            whole, stream = (client.completions.create(**fields, stream=x) for x in (False, True))
            server.send_signal(signal.SIGTERM)
            text = "".join(event.choices[0].text for event in stream)
            assert (
                text
                == whole.choices[0].text
                == llm.generate("a", greedy(250, ignore_eos=True))[0].text
            )
            log = server.communicate(timeout=30)[1]
        finally:
            server.kill()
    assert server.returncode == -signal.SIGTERM and "Ready after" in log
    assert not any(word in log for word in ("diary", "sesame", "Traceback"))


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "signals"), [(1, 1), (600, 2)])
def test_a_client_that_stops_reading_cannot_keep_it_alive(byte_model, tmp_path, seconds, signals):
    command = ["-m", "lcattn", "serve", byte_model, "--port=0", f"--shutdown-timeout={seconds}"]
    started = process(*command, cache=tmp_path)
    body = {"prompt": "a", "n": 1024, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with subprocess.Popen(**started, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            url = server.stdout.readline().split()[-1].rstrip("/")
            with httpx.stream("POST", f"{url}/completions", json=body, timeout=60) as response:
                lines = response.iter_lines()
                next(x for x in lines if x.startswith("data"))
                for _ in range(signals):
                    server.send_signal(signal.SIGTERM)
                    time.sleep(0.5)
                assert server.wait(20) == -signal.SIGTERM
        finally:
            server.kill()


@pytest.mark.slow
def test_under_load_every_request_is_answered_rightly_and_nothing_leaks(byte_model, tmp_path):
    script = process(
        ROOT / "scripts" / "load_server.py", byte_model, "--requests=1000", cache=tmp_path
    )
    done = subprocess.run(**script, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert "failed" not in done.stderr and "Traceback" not in done.stderr
    report = json.loads(done.stdout)
    counts, rounds = report["outcomes"], len(report["mib_after_each_round"])
    assert rounds >= 4 and sum(counts.values()) == 250 * rounds
    assert counts["dropped"] > 175 and counts["refused"] > 25
