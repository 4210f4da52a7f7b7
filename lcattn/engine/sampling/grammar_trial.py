"""Compiles each new grammar in another process first, which a bad one may crash or stall.

That process runs this file as a script, and so imports nothing of lcattn.
"""

import atexit
import contextlib
import json
import queue
import select
import subprocess
import sys
import threading
from typing import Any

MAX_SECONDS, MAX_BYTES = 5, 2**31
_MAX_PROCESSES = 4
_STACK_BYTES = 2**19  # far less than any thread has that then compiles the grammar itself

_idle: "queue.LifoQueue[subprocess.Popen | None]" = queue.LifoQueue()
for _ in range(_MAX_PROCESSES):
    _idle.put(None)


def new_matcher(tokenizer: Any, grammar: str) -> Any:
    import llguidance

    # Each optional property of an object takes four items.
    limits = llguidance.LLParserLimits(
        max_items_in_row=10_000, step_max_items=1_000_000, verbose_errors=False
    )
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def check(grammar: str) -> None:
    """Raises ValueError unless compiling it ends within the limits, with whatever result."""
    process, has_ended = _idle.get(), False
    try:
        if process is None or process.poll() is not None:
            process = _start()
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(grammar).encode() + b"\n")
            process.stdin.flush()
            is_ready = select.select([process.stdout], [], [], MAX_SECONDS)[0]
            has_ended = bool(is_ready and process.stdout.readline())
    finally:
        if process is not None and not has_ended:
            process.kill()
            process.communicate()
        _idle.put(process if has_ended else None)
    if not has_ended:
        raise ValueError(
            f"the schema or regex is nested too deeply, or takes over {MAX_SECONDS} s or "
            f"{MAX_BYTES // 2**30} GiB to compile; simplify it"
        )


@atexit.register
def _end_processes() -> None:
    for process in filter(None, list(_idle.queue)):
        process.kill()
        process.communicate()


def _start() -> subprocess.Popen:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-P", __file__, json.dumps(sys.path)]
    process = subprocess.Popen(command, **pipes, stderr=subprocess.DEVNULL, start_new_session=True)
    if not (process.stdout and process.stdout.readline()):
        raise RuntimeError(f"{sys.executable} could not start the process that checks grammars")
    return process


def _serve() -> None:
    import resource

    import llguidance

    tokenizer = llguidance.LLTokenizer("byte")
    for limit, most in ((resource.RLIMIT_DATA, MAX_BYTES), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError):  # A lower limit is already in force.
            resource.setrlimit(limit, (most, most))
    print(flush=True)
    for line in sys.stdin:
        new_matcher(tokenizer, json.loads(line))
        print(flush=True)


if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[1])
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
