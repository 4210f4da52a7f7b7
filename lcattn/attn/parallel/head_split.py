"""Tensor parallelism: which device holds which heads, where each group shares a key head."""

import dataclasses
import functools

import numpy as np

PADDING = -1


@dataclasses.dataclass(frozen=True)
class HeadSplit:
    """With more devices than groups, a key head is copied, and its group is shared out."""

    num_heads: int
    num_groups: int
    count: int

    @property
    def local_groups(self) -> int:
        return -(-self.num_groups // self.count)

    @property
    def local_heads(self) -> int:
        """Padding included."""
        return self.local_groups * self._local_size

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """The model's key head in each of the devices' places: [count, local groups]."""
        places = np.arange(self.count * self.local_groups).reshape(self.count, -1)
        return np.minimum(places // self._replicas, self.num_groups - 1)

    @functools.cached_property
    def heads(self) -> np.ndarray:
        """Likewise [count, local heads], with PADDING in the places left over."""
        group, replica = np.divmod(np.arange(self.groups.size)[:, None], self._replicas)
        member = replica * self._local_size + np.arange(self._local_size)
        real = (group < self.num_groups) & (member < self._size)
        return np.where(real, group * self._size + member, PADDING).reshape(self.count, -1)

    @functools.cached_property
    def computed(self) -> np.ndarray:
        """`heads`, with padding that repeats a real head, whose output is then dropped.

        A head of zeros would attend evenly, which is the costliest case for an estimated pattern.
        """
        first_of_group = np.repeat(self.groups, self._local_size, axis=1) * self._size
        return np.where(self.heads == PADDING, first_of_group, self.heads)

    @property
    def _size(self) -> int:
        return self.num_heads // self.num_groups

    @property
    def _local_size(self) -> int:
        return -(-self._size // self._replicas)

    @property
    def _replicas(self) -> int:
        return max(1, self.count // self.num_groups)
