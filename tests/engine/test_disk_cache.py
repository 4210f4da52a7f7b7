"""The disk tier's folder: its privacy, its bound, and what accidents do to it."""

import multiprocessing
import os
import random
import resource
import signal
import time
import warnings

import numpy as np
import pytest

from lcattn.engine.cache.disk import FOLDER, DiskCache, Record, name_of

SIZE, BOUND, COUNT = 200_000, 2_000_000, 30
CONTENTS = [np.random.default_rng(n).integers(256, size=SIZE, dtype=np.uint8) for n in range(COUNT)]


def record(n):
    return Record(name_of(bytes([n])), {"n": n}, CONTENTS[n], time.time_ns())


def test_the_folder_is_private_and_only_our_files_are_deleted(tmp_path):
    folder, mask = tmp_path / FOLDER, os.umask(0)
    folder.mkdir()
    theirs = [tmp_path / f"{record(0).name}.kv", folder / "notes.kv", folder / "a.tmp"]
    for path in theirs:
        path.write_text("mine")
    try:
        disk = DiskCache(tmp_path, BOUND)
        for n in range(COUNT):
            disk.write([record(n)])
    finally:
        os.umask(mask)
    assert folder.stat().st_mode & 0o777 == 0o700
    assert {x.path.stat().st_mode & 0o777 for x in disk.files()} == {0o600}
    assert disk.has(record(COUNT - 1).name) and not disk.has(record(0).name)
    disk.clear()
    assert not list(disk.files()) and all(path.read_text() == "mine" for path in theirs)


def test_another_users_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(ValueError, match="belongs to another user"):
        DiskCache(tmp_path)


def test_what_cannot_be_written_warns_once(tmp_path):
    disk = DiskCache(tmp_path)
    (tmp_path / FOLDER / f"{record(0).name}.kv").mkdir()
    with pytest.warns(UserWarning, match="cannot write") as caught:
        for _ in range(2):
            disk.write([record(0)])
        assert disk.read(record(0).name, SIZE) is None
    assert len(caught) == 1 and not list((tmp_path / FOLDER).glob("*.tmp"))


def write_for_ever(folder, seed, is_full, started):
    warnings.simplefilter("ignore")
    if is_full:  # A write then fails half way, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, SIZE // 2))
    disk, rng = DiskCache(folder, BOUND), random.Random(seed)
    started.send(None)
    while True:
        disk.write([record(n) for n in rng.sample(range(COUNT), 3)])


def damage(paths, rng):
    path, other = rng.choices(paths, k=2)
    data = bytearray(path.read_bytes() or b"0")
    place = rng.randrange(rng.choice([min(40, len(data)), len(data)]))
    kind = rng.randrange(3)
    if kind == 0:
        data[place] ^= 1 << rng.randrange(8)
    elif kind == 1:
        del data[place:]
    elif other.stat().st_size == len(data):  # A whole entry, under another's name.
        data = other.read_bytes()
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:cannot read")
def test_kills_damage_a_full_disk_and_two_writers_give_no_wrong_page(tmp_path):
    rng, context = random.Random(0), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lcattn", "pytest"])
    outcomes = {"read": 0, "refused": 0, "unfinished": 0}
    for trial in range(200):
        ready, started = context.Pipe()
        writers = [
            context.Process(
                target=write_for_ever, args=(tmp_path, 2 * trial + n, rng.random() < 0.2, started)
            )
            for n in range(2)
        ]
        for writer in writers:
            writer.start()
        assert ready.poll(60)
        time.sleep(rng.uniform(0, 0.02))
        for writer in writers:
            writer.kill()
            writer.join()
            assert writer.exitcode == -signal.SIGKILL

        paths = sorted((tmp_path / FOLDER).iterdir())
        assert sum(x.stat().st_size for x in paths if x.stem != "size") <= BOUND
        outcomes["unfinished"] += any(x.suffix == ".tmp" for x in paths)
        if entries := [x for x in paths if x.suffix == ".kv"]:
            damage(entries, rng)
        disk = DiskCache(tmp_path, BOUND)
        for n in (n for n in range(COUNT) if disk.has(record(n).name)):
            found = disk.read(record(n).name, SIZE)
            outcomes["read" if found else "refused"] += 1
            assert found is None or (found[0] == {"n": n} and (found[1] == CONTENTS[n]).all())
    assert min(outcomes.values()) > 5, outcomes
