"""A walk whose tiles are each one copy from inside an array, and come through a `Pipeline`."""

from collections.abc import Callable

import jax

from lcattn.pallas_kernels.attention.common import masks
from lcattn.pallas_kernels.attention.common.walk import Rotate, Run, Walk
from lcattn.pallas_kernels.primitives.layouts import ROWS
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles
from lcattn.pallas_kernels.scores import TileRules

type Sources = Callable[[Run, jax.Array], Tiles]
"""Where the keys and values of a run's step lie, by its first key or column."""


def walk_tiles[C](
    walk: Walk,
    pipe: Pipeline,
    first_row: jax.Array,
    carry: C,
    fold_in: Callable[[Run, TileRules, Tiles, C], C],
    *,
    keys: Sources,
    columns: Sources,
    rotate: Rotate = lambda *_: None,
    last_step: Callable[[Run], jax.Array] = lambda run: run.last,
) -> C:
    """For a warpgroup whose queries start at `first_row` of their tile."""

    def through(run: Run, carry: C, sources: Sources, rules_at: Callable[..., TileRules]) -> C:
        def visit(n: jax.Array, tiles: Tiles, carry: C) -> C:
            return fold_in(run, rules_at(run.start(n)), tiles, carry)

        return pipe.run(
            run.first, last_step(run), carry, lambda n: sources(run, run.start(n)), visit
        )

    def of_keys(run: Run, carry: C) -> C:
        def rules_at(start: jax.Array) -> TileRules:
            return masks.of_keys(walk, run.key_run, start, first_row, ROWS, run.read_again)

        return through(run, carry, keys, rules_at)

    def of_columns(run: Run, carry: C) -> C:
        def rules_at(start: jax.Array) -> TileRules:
            return masks.of_columns(walk, run.key_run, start, first_row)

        return through(run, carry, columns, rules_at)

    return walk.run(carry, rotate=rotate, keys=of_keys, columns=of_columns)[1]
