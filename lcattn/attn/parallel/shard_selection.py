"""Cuts a selection down to the keys of one device's stripes."""

import dataclasses
import math

import jax.numpy as jnp

from lcattn.attn.backends.protocol import Tile
from lcattn.attn.planning import ranking
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.planning.planner import Selection, TileList
from lcattn.pallas_kernels.plan import PROBE_BLOCK
from lcattn.shapes import UNBOUNDED


def shard_selection(inputs: AttentionInputs, selection: Selection, tile: Tile) -> Selection:
    """The same keys over all devices, each on the one that holds it."""
    cp, capacity, tiles = inputs.cp, inputs.kv.capacity, selection.tiles
    if tiles is None:  # Bands get a list of every tile that lies here.
        block_q, block_kv = tile
        if cp.size % block_kv:
            block_kv = math.gcd(cp.size, min(block_kv, PROBE_BLOCK))
        starts = cp.own(-(-capacity // block_kv), block_kv) * block_kv
        starts = jnp.broadcast_to(starts, (len(inputs.q), 1, 1, len(starts)))
        return dataclasses.replace(selection, tiles=TileList(block_q, block_kv, starts))

    if isinstance(tiles.base, int):  # Each block lies in one stripe.
        most = cp.most_held(-(-capacity // tiles.block_kv), tiles.block_kv)
        places = ranking.true_indices(cp.holds(tiles.starts), min(most, tiles.starts.shape[3]))
        starts = jnp.take_along_axis(tiles.starts, places, 3, mode="fill", fill_value=UNBOUNDED)
        return dataclasses.replace(selection, tiles=tiles._replace(starts=starts))

    # Tiles that follow a diagonal cross the stripes' edges, where key runs must then end.
    firsts = cp.own(-(-capacity // cp.size), cp.size) * cp.size
    return dataclasses.replace(selection, within=(firsts, firsts + cp.size))
