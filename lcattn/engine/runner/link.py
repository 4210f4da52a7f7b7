"""Carries a step's hidden states from one stage of a pipeline to the next, without waiting."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

_STAGE_AXIS = "stage"


class Link:
    """`like` is always a tree of the arrays' shapes, with their shardings on either stage."""

    def __init__(self, source: Mesh, target: Mesh) -> None:
        self._source, self._target = source, target
        self._is_local = bool(source.local_devices and target.local_devices)
        both = np.stack([source.devices, target.devices])
        self._both = Mesh(both, (_STAGE_AXIS, *source.axis_names))
        self._sent: Any = None

    def send(self, arrays: Any, like: Any) -> None:
        if self._is_local:
            self._sent = jax.device_put(arrays, _shardings(like, self._target))
        else:
            self._exchange(jax.device_put(arrays, _shardings(like, self._source)))

    def receive(self, like: Any) -> Any:
        if self._is_local:
            sent, self._sent = self._sent, None
            return sent
        with jax.set_mesh(self._target):
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), like)
        return jax.tree.map(_same_buffers, self._exchange(zeros), like)

    def _exchange(self, arrays: Any) -> Any:
        """Between processes it is a collective, since not every platform can copy across them."""

        def stacked(x: Any) -> jax.Array:
            first, *others = tuple(x.sharding.spec) or (None,)
            axes = (_STAGE_AXIS, *jax.tree.leaves(first))
            sharding = NamedSharding(self._both, jax.P(axes, *others))
            like = jax.ShapeDtypeStruct((2 * len(x), *x.shape[1:]), x.dtype, sharding=sharding)
            return _same_buffers(x, like)

        arrays = jax.tree.map(stacked, arrays)
        with jax.set_mesh(self._both):
            return _pass_on(tuple(x.sharding.spec for x in jax.tree.leaves(arrays)), arrays)


@functools.partial(jax.jit, static_argnums=0)
def _pass_on(specs: tuple[jax.P, ...], arrays: Any) -> Any:
    own = jax.tree.unflatten(jax.tree.structure(arrays), specs)
    shift = functools.partial(jax.lax.ppermute, axis_name=_STAGE_AXIS, perm=[(0, 1)])
    return jax.shard_map(shift, in_specs=(own,), out_specs=own)(arrays)


def _shardings(like: Any, mesh: Mesh) -> Any:
    return jax.tree.map(lambda x: NamedSharding(mesh, x.sharding.spec), like)


def _same_buffers(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    buffers = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, buffers)
