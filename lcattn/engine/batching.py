"""How work is batched into steps: for speed, or so that no result depends on its batch."""

import dataclasses
import random
import zlib

import numpy as np

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.attn.patterns import ModelPattern
from lcattn.models.decoder import SCORE_SLICE
from lcattn.shapes import bucket

MIN_STEP = 128
_ROW_BUCKETS = (1, 4, 16, 32, 64, 128, 256, 384)  # and then every power of two


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """Sizes that suit one kind of device. They count tokens, unless their names say otherwise."""

    dense_step: int  # It fills the device. A window's cache grows with it.
    sparse_step: int  # Estimation is paid once a step, so this one is longer.
    mlp_slice: int
    packed_step: int  # the budget of a step that several prompts share
    max_running: int  # requests
    decode_layers: int  # to a compiled program; more cost compilation, and fewer cost dispatches
    stacked_bytes: int  # the largest weight that such a program takes in a stack
    worth_cascade: int  # the key reads that cascade attention must save
    snapshot_bytes: int  # for the recurrent states that prefix reuse keeps
    rows_per_read: int  # the decode rows whose arithmetic takes as long as reading the weights
    wait_bytes: int  # what the device could read while it waits for the host to start a step
    layer_bytes: int  # likewise, in the time of a layer's small kernels
    # In deterministic mode each kind of step has one shape, whatever the work:
    exact_step: int
    exact_last_pages: int  # the tokens of a step of prompts' last pages
    exact_running: int
    exact_cascade_grain: int

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if size.bit_count() != 1:
                raise ValueError(f"{name}={size} must be a power of two, as compiled shapes are")


GPU_TUNING = Tuning(  # Measured on an H100.
    dense_step=16384,
    sparse_step=65536,
    mlp_slice=16384,
    packed_step=8192,
    max_running=512,
    decode_layers=8,
    stacked_bytes=2**19,
    worth_cascade=32768,
    snapshot_bytes=2**31,
    rows_per_read=128,
    wait_bytes=2**33,
    layer_bytes=2**27,
    exact_step=4096,
    exact_last_pages=1024,
    exact_running=32,
    exact_cascade_grain=2048,
)


CPU_TUNING = Tuning(
    dense_step=1024,
    sparse_step=8192,
    mlp_slice=1024,
    packed_step=1024,
    max_running=64,
    decode_layers=1,
    stacked_bytes=1,
    worth_cascade=1024,
    snapshot_bytes=2**28,
    rows_per_read=4,
    wait_bytes=2**25,
    layer_bytes=2**10,
    exact_step=512,
    exact_last_pages=256,
    exact_running=8,
    exact_cascade_grain=256,
)


@dataclasses.dataclass(frozen=True)
class Batching:
    """Shapes follow the work and the free memory."""

    tuning: Tuning

    is_invariant = False
    mixes_decodes = True
    """Whether a generated token may go through the same matmuls as a prompt's."""
    min_table_width = 1
    min_scored_tokens = PAGE_SIZE

    @property
    def max_running(self) -> int:
        """The most requests that run together on a replica, memory allowing."""
        return self.tuning.max_running

    @property
    def cascade_grain(self) -> int | None:
        """If set, cascade attention cuts a row at a multiple of this, whatever it shares."""
        return None

    def row_bucket(self, count: int, max_running: int) -> int:
        """The rows that `count` decodes, or samples, are padded to."""
        return next((size for size in _ROW_BUCKETS if count <= size), bucket(count, smallest=1))

    def fixed_step(self, before_last_page: bool) -> int | None:
        """The tokens that every step of such chunks is padded to, if its shape is fixed."""
        return None

    def prefill_steps(self, pattern: ModelPattern) -> list[int]:
        """The steps that memory may choose among, longest first."""
        longest = self.tuning.sparse_step if pattern.is_sparse else self.tuning.dense_step
        return [longest >> n for n in range((longest // MIN_STEP).bit_length())]

    def mlp_slices(self, step: int) -> list[int]:
        widest = min(bucket(step), self.tuning.mlp_slice)
        return [widest >> n for n in range(4)]

    def default_seed(self, prompt: np.ndarray, seeds: random.Random) -> int:
        return seeds.getrandbits(64)


class InvariantBatching(Batching):
    """For `deterministic=True`. Matmul rounding depends on the batch's shape, so each kind of step
    has one shape, and prefill and decode take turns."""

    is_invariant = True
    mixes_decodes = False
    min_table_width = 32  # A narrower one has fewer splits and rotations, and rounds differently.
    min_scored_tokens = SCORE_SLICE

    @property
    def max_running(self) -> int:
        return self.tuning.exact_running

    @property
    def cascade_grain(self) -> int:
        return self.tuning.exact_cascade_grain

    def row_bucket(self, count: int, max_running: int) -> int:
        return max_running

    def fixed_step(self, before_last_page: bool) -> int:
        return self.tuning.exact_step if before_last_page else self.tuning.exact_last_pages

    def prefill_steps(self, pattern: ModelPattern) -> list[int]:
        return [self.tuning.sparse_step if pattern.looks_ahead else self.tuning.exact_step]

    def mlp_slices(self, step: int) -> list[int]:
        return [min(bucket(step), self.tuning.packed_step // 4)]

    def default_seed(self, prompt: np.ndarray, seeds: random.Random) -> int:
        return zlib.crc32(prompt.data)
