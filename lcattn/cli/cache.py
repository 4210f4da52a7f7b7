"""`lcattn cache`."""

import collections
import datetime
import itertools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.engine.cache.disk import FOLDER, DiskCache, Header, StoredFile
from lcattn.engine.memory.prediction import gib


def cache(
    *,
    cache_dir: Annotated[Path, Argument(help="A folder that was given as --cache-dir.")],
    clear: Annotated[bool, Option("--clear", help="Delete its pages, and nothing else.")] = False,
) -> None:
    """List what a cache folder holds for each model, or clear it."""
    if not (cache_dir / FOLDER).is_dir():
        raise ValueError(f"{cache_dir} has no {FOLDER}; give a folder that was used as --cache-dir")
    disk = DiskCache(cache_dir)
    found = sorted(disk.headers(), key=_owner)
    for owner, own in itertools.groupby(found, _owner):
        print(f"{owner}: {_describe(list(own))}")
    total = gib(sum(file.size for file, _ in found))
    if clear:
        disk.clear()
    print(f"{'Deleted ' if clear else ''}{total} in all")


def _owner(entry: tuple[StoredFile, Header]) -> str:
    _, header = entry
    return (
        f"{header['model']!r} with settings {header.get('settings')!r}"
        if "model" in header
        else "Damaged"
    )


def _describe(entries: list[tuple[StoredFile, Header]]) -> str:
    by_group = collections.Counter(str(header.get("group", "")) for _, header in entries)
    tokens = PAGE_SIZE * max((n for x, n in by_group.items() if x.isdecimal()), default=0)
    snapshots = f", {by_group['None']:,} snapshots" if by_group["None"] else ""
    used = datetime.datetime.fromtimestamp(max(file.last_use for file, _ in entries) / 1e9)
    size = gib(sum(file.size for file, _ in entries))
    return f"{tokens:,} tokens{snapshots}, {size}, last used {used:%Y-%m-%d %H:%M}"
