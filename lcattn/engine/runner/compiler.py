"""Compiles programs side by side, and shows that it is doing so."""

import concurrent.futures
import os
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled, Lowered, Wrapped

from lcattn.engine.runner import program_cache
from lcattn.models.quantization import quantized_matmul
from lcattn.progress import progress_bar

_threads = concurrent.futures.ThreadPoolExecutor(os.cpu_count(), "lcattn-compile")


class _ArraySpec(NamedTuple):
    """Like a `jax.ShapeDtypeStruct`, which is too slow to make for every step."""

    shape: tuple[int, ...]
    dtype: Any
    sharding: NamedSharding


class Compiler:
    """Tracing holds Python's lock, so the caller's thread does it. XLA's part goes to others."""

    def __init__(self, mesh: Mesh, backend: str, progress: bool) -> None:
        self._mesh, self._backend, self._progress = mesh, backend, progress
        self._replicated = NamedSharding(mesh, jax.P())
        self._programs: dict[tuple, Future[Compiled]] = {}
        self._bar: Any = None

    def start(
        self, program: Wrapped, static: Hashable, *arguments: Any, copy: int = 0
    ) -> Future[Compiled]:
        """Starts to compile for arguments like these. The result is called without `static`.

        Each `copy` is loaded by itself, and so keeps a CUDA graph of its own.
        """
        leaves, structure = jax.tree.flatten(arguments)
        specs = tuple(map(self._spec_of, leaves))
        key = (program, static, structure, specs, copy)
        if (future := self._programs.get(key)) is not None:
            return future
        shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in specs)
        name = program_cache.name_of(
            program, (static, self._backend), structure, shapes, self._mesh
        )
        if (stored := program_cache.read(name)) is not None:
            future = _threads.submit(self._load, stored)
        elif copy:
            first = self.start(program, static, *arguments)
            future = _threads.submit(lambda: self._load(serialize(first.result())))
        else:
            self._count_one_more()
            # The caller may have set another mesh.
            with jax.set_mesh(self._mesh), quantized_matmul.backend(self._backend):
                lowered = program.trace(static, *jax.tree.unflatten(structure, shapes)).lower()
            future = _threads.submit(_compile, lowered, name)
        self._programs[key] = future
        return future

    def wait(self, futures: Iterable[Future[Compiled]]) -> list[Compiled]:
        futures = list(futures)
        try:
            while self._bar is not None and concurrent.futures.wait(futures, 0.5).not_done:
                self._refresh()
            return [future.result() for future in futures]
        except Exception:  # Memory may have run out, which need not happen the next time.
            self._programs = {k: x for k, x in self._programs.items() if x not in futures}
            raise
        finally:
            if (bar := self._bar) is not None:
                self._bar = None
                bar.close()

    def run(self, program: Wrapped, static: Hashable, *arguments: Any) -> Any:
        (compiled,) = self.wait([self.start(program, static, *arguments)])
        return compiled(*arguments)

    def _load(self, serialized: program_cache.Serialized) -> Compiled:
        devices = list(self._mesh.devices.flat)
        return deserialize_and_load(*serialized, devices[0].client, devices)

    def _spec_of(self, x: Any) -> _ArraySpec:
        """Arrays that are not yet on the mesh go to every device."""
        sharding = getattr(x, "sharding", None)
        if not isinstance(sharding, NamedSharding) or sharding.is_fully_replicated:
            sharding = self._replicated
        # A user's pattern or module may hold NumPy's int64, or a random key.
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        return _ArraySpec(x.shape, dtype, sharding)

    def _count_one_more(self) -> None:
        if self._bar is None:
            self._bar = progress_bar(
                self._progress, desc="Compiling", total=0, unit="program", miniters=0, position=0
            )
        self._bar.total += 1
        self._refresh()

    def _refresh(self) -> None:
        unfinished = sum(not future.done() for future in self._programs.values())
        self._bar.update(max(self._bar.total - max(unfinished, 1) - self._bar.n, 0))


def _compile(lowered: Lowered, name: Path | None) -> Compiled:
    compiled = lowered.compile()
    program_cache.write(name, compiled)
    return compiled
