"""Starts one host's processes of a job, and stops them all if one is lost.

    python scripts/launch.py --processes 2 batch --input IN --output OUT --tensor-parallel 2

On several hosts, run it on each, with the same --coordinator and --hosts, and its own --host-id.
"""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

_GRACE_SECONDS = 10


def launch(command: list[str], coordinator: str, hosts: int, host_id: int, count: int) -> int:
    """Returns the exit status of a process that fails, or 0."""
    children: list[subprocess.Popen] = []
    try:
        for n in range(count):
            place = [f"--num-processes={hosts * count}", f"--process-id={host_id * count + n}"]
            # One process takes all of its host's GPUs, and several take one each.
            devices = {"JAX_LOCAL_DEVICE_IDS": str(n)} if count > 1 else {}
            arguments = ["-m", "lcattn", *command, f"--coordinator={coordinator}", *place]
            children.append(
                subprocess.Popen([sys.executable, *arguments], env=os.environ | devices)
            )
        while None in (quantized := [child.poll() for child in children]) and not any(quantized):
            time.sleep(0.1)
        deadline = time.monotonic() + _GRACE_SECONDS  # The others may have a message to print.
        for child in children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(deadline - time.monotonic())
    finally:
        for child in children:
            child.kill()
            child.wait()
    if (code := min(filter(None, quantized), default=0)) < 0:
        print(f"error: a process was lost to signal {-code}; run the job again", file=sys.stderr)
    return 1 if code < 0 else code


def _free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return "{}:{}".format(*probe.getsockname())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--processes", type=int, default=1, help="on this host")
    parser.add_argument("--coordinator", help="HOST:PORT of host 0")
    parser.add_argument("--hosts", type=int, default=1)
    parser.add_argument("--host-id", type=int, default=0)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="generate or batch, and options")
    given = parser.parse_args()
    if not given.command or given.processes < 1:
        parser.error("give --processes 1 or more, and then a command")
    if given.hosts > 1 and not given.coordinator:
        parser.error("several hosts need --coordinator HOST:PORT")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    address = given.coordinator or _free_address()
    sys.exit(launch(given.command, address, given.hosts, given.host_id, given.processes))
