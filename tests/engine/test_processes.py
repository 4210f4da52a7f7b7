"""Jobs that are killed, and jobs of several processes."""

import random
import subprocess
import time

import jax
import psutil
import pytest
from support import ALPHABET, ROOT, process, read_lines, write_lines

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the jobs run on CPUs")
LAUNCH = [ROOT / "scripts" / "launch.py", "--processes=2"]


def batch(model, folder, count):
    """The arguments of a sampling job over shared documents."""
    rng = random.Random(0)
    documents = ["".join(rng.choices(ALPHABET, k=length)) for length in (0, 300, 600)]
    requests = [
        {
            "id": n,
            "prompt": rng.choice(documents) + ALPHABET[n % 50 :],
            "max_tokens": rng.randint(1, 90),
        }
        for n in range(count)
    ]
    source = write_lines(folder / "in", requests)
    return ["batch", "--model", model, "--input", source, "--temperature=1", "--deterministic"]


def answers(path):
    return sorted((record["id"], record["token_ids"]) for record in read_lines(path))


def wait_for_more(path, running):
    def size():
        return path.read_bytes().count(b"\n") if path.exists() else 0

    before = size()
    while size() <= before:
        assert running.poll() is None
        time.sleep(0.002)


@pytest.mark.slow
def test_killed_again_and_again_it_gives_the_unbroken_results_once(run, model, tmp_path):
    job, rng, output = batch(model, tmp_path, 400), random.Random(1), tmp_path / "out"
    assert run(*job, "--output", tmp_path / "unbroken")[0] == 0
    command = process("-m", "lcattn", *job, "--output", output, cache=tmp_path)
    for attempt in range(4):
        with subprocess.Popen(**command, stderr=subprocess.DEVNULL) as running:
            if attempt % 3 == 2:  # While it starts, checks or resumes.
                time.sleep(rng.uniform(0.5, 2.5))
            else:
                wait_for_more(output, running)
                time.sleep(rng.uniform(0, 0.05))
            running.kill()
        assert running.returncode == -9
    assert run(*job, "--output", output)[0] == 0
    assert answers(output) == answers(tmp_path / "unbroken")
    assert [name for name, _ in answers(output)] == list(range(400))


@pytest.mark.in_ci("pipeline")
@pytest.mark.slow
@pytest.mark.parametrize(
    "axis", [pytest.param("tensor", marks=pytest.mark.exhaustive), "context", "data", "pipeline"]
)
def test_two_processes_answer_as_one_and_survive_a_loss(run, model, tmp_path, axis):
    job, output = batch(model, tmp_path, 60), tmp_path / "out"
    assert run(*job, "--output", tmp_path / "one")[0] == 0
    command = process(*LAUNCH, *job, "--output", output, f"--{axis}-parallel=2", cache=tmp_path)
    with subprocess.Popen(**command, stderr=subprocess.PIPE) as running:
        wait_for_more(output, running)
        children = psutil.Process(running.pid).children()
        next(x for x in children if "--process-id=1" in x.cmdline()).kill()
        assert "run the job again" in running.communicate(timeout=60)[1]
    assert running.returncode == 1 and len(read_lines(output)) < 60
    done = subprocess.run(**command, capture_output=True)
    assert done.returncode == 0 and done.stdout.count("already done") == 1, done.stderr
    assert answers(output) == answers(tmp_path / "one")


@pytest.mark.slow
def test_two_processes_print_one_answer(run, model, tmp_path):
    job = ["generate", "--model", model, "--prompt=Hello", "--max-tokens=9"]
    command = process(*LAUNCH, *job, "--tensor-parallel=2", cache=tmp_path)
    done = subprocess.run(**command, capture_output=True)
    assert (done.returncode, done.stdout) == run(*job)[:2], done.stderr
    *progress, summary = filter(str.strip, done.stderr.splitlines())
    assert "9 out" in summary and [line for line in progress if "%|" not in line] == []


@pytest.mark.slow
@pytest.mark.exhaustive
def test_replicas_of_two_processes_each_give_one_devices_answers(run, byte_model, tmp_path):
    """Each process also follows the constraints and log-probabilities of the other replica."""
    fields = [{"regex": "[a-f]{3,9}"}, {"logprobs": 2}, {"n": 2}]
    lines = [{"id": n, "prompt": "ab" * 200 + str(n)} | fields[n % 3] for n in range(9)]
    job = ["batch", "--model", byte_model, "--input", write_lines(tmp_path / "in", lines)]
    job += ["--max-tokens=9", "--temperature=0", "--deterministic", "--output"]
    assert run(*job, tmp_path / "one")[0] == 0
    layout = ["--context-parallel=2", "--data-parallel=2"]
    command = process(LAUNCH[0], "--processes=4", *job, tmp_path / "out", *layout, cache=tmp_path)
    done = subprocess.run(**command, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert answers(tmp_path / "out") == answers(tmp_path / "one")
