"""The settings of the parts that only some families have: MoE, MLA, recurrence and Qwen4's."""

import dataclasses
import functools
import itertools
import math

from lcattn.attn.paged.spec import PAGE_SIZE
from lcattn.checks import set_fields, whole_number
from lcattn.shapes import round_up


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertConfig:
    """A mixture of experts (MoE), in place of the MLP of all but `dense_layers`."""

    num_experts: int
    top_k: int  # experts for each token
    width: int  # of an expert's MLP
    dense_layers: tuple[int, ...] = ()
    shared_width: int = 0  # of the MLP that every token also passes through
    has_shared_gate: bool = False  # whether a sigmoid weighs that one
    sigmoid_scores: bool = False  # for a softmax; a bias then joins them to choose the experts
    num_groups: int = 1  # of consecutive experts
    top_groups: int = 1  # the groups that a token's experts may come from
    normalizes: bool = False  # whether the chosen experts' weights are divided by their sum
    scale: float = 1.0  # on those weights

    def __post_init__(self) -> None:
        set_fields(self, dense_layers=tuple(self.dense_layers))
        group_size, rest = divmod(self.num_experts, self.num_groups)
        if rest or self.top_groups > self.num_groups:
            raise ValueError(
                f"n_group={self.num_groups} must divide the {self.num_experts} experts, and be at "
                f"least topk_group={self.top_groups}"
            )
        if self.top_k > self.top_groups * group_size:
            raise ValueError(
                f"num_experts_per_tok={self.top_k} must be at most the "
                f"{self.top_groups * group_size} experts that a token can choose from"
            )

    def num_parameters(self, hidden_size: int, bias: bool) -> int:
        """In one layer. Only the shared MLP can have a `bias`."""
        widths = self.num_experts * self.width + self.shared_width
        gates = self.num_experts + self.has_shared_gate
        biases = self.sigmoid_scores * self.num_experts
        if bias and self.shared_width:
            biases += 2 * self.shared_width + hidden_size
        return hidden_size * (3 * widths + gates) + biases


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentConfig:
    """Multi-head latent attention (MLA). The model's `head_dim` is that of q and expanded keys."""

    rank: int
    rope_dim: int  # the last features of q and k, which alone are rotated
    value_dim: int
    q_rank: int | None = None  # None projects q in one step
    interleaved: bool = True  # whether RoPE pairs adjacent features
    score_gain: float = 1.0  # on the softmax scale

    def __post_init__(self) -> None:
        if self.rope_dim % 2:
            raise ValueError(
                f"qk_rope_head_dim={self.rope_dim} must be even, since RoPE rotates pairs"
            )

    def num_parameters(self, hidden_size: int, num_heads: int, head_dim: int, bias: bool) -> int:
        """In one layer, apart from the output projection."""
        q_rank = self.q_rank or 0
        down = (hidden_size + bias) * (q_rank + self.rank + self.rope_dim)
        q = (q_rank or hidden_size) * head_dim
        kv = self.rank * (head_dim - self.rope_dim + self.value_dim)
        return down + num_heads * (q + kv) + q_rank + self.rank


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    """Gated DeltaNet, in place of the attention of some `layers`."""

    layers: tuple[int, ...]
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int = 4
    by_key_head: bool = False  # whether two projections, grouped so, take the place of four
    sigmoid_gate: bool = False  # on the output, for SiLU

    def __post_init__(self) -> None:
        set_fields(self, layers=tuple(self.layers))
        whole_number("linear_conv_kernel_dim", self.conv_size, 2)
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(
                f"linear_num_value_heads={self.num_value_heads} must be a multiple of "
                f"linear_num_key_heads={self.num_key_heads}"
            )

    @property
    def num_channels(self) -> int:
        """Those of q, k and v."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def inputs(self) -> dict[str, str]:
        """The projections of the hidden states, with the logical axis of each one's rows."""
        if self.by_key_head:
            return {"in_proj_qkvz": "delta_qkvz", "in_proj_ba": "delta_ba"}
        axes = {"in_proj_qkv": "delta_qkv", "in_proj_z": "delta_z"}
        return axes | dict.fromkeys(["in_proj_b", "in_proj_a"], "delta_heads")

    def num_parameters(self, hidden_size: int) -> int:
        """In one layer."""
        heads, channels = self.num_value_heads, self.num_channels
        matrices = hidden_size * (channels + 2 * heads * (self.value_dim + 1))
        return matrices + channels * self.conv_size + 2 * heads + self.value_dim


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamConfig:
    """Hyper-connections: the residual is `count` streams, mixed through gates of low `rank`."""

    count: int
    rank: int

    def num_parameters(self, hidden_size: int, *, injects: bool) -> int:
        return self.count * hidden_size * (1 + 2 * self.rank + injects * self.count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """Each query attends the `budget` keys of its best blocks, and the block that it stands in."""

    num_heads: int
    head_dim: int
    block_size: int
    budget: int

    def __post_init__(self) -> None:
        if PAGE_SIZE % self.block_size or self.block_size > 128 or self.budget % self.block_size:
            raise ValueError(
                f"indexer_compress_ratio={self.block_size} must be a power of two up to 128 that "
                f"divides indexer_budget={self.budget}"
            )

    def num_parameters(self, hidden_size: int) -> int:
        return (hidden_size * (self.num_heads + 1) + 2) * self.head_dim


@dataclasses.dataclass(frozen=True, kw_only=True)
class NgramConfig:
    """Embeddings of the last 2 to `size` tokens, which some `layers` add to their input."""

    layers: tuple[int, ...]
    size: int
    heads_per_ngram: int
    embed_dim: int
    conv_size: int
    end_token: int  # No n-gram reaches back past one.
    least_rows: int  # of a head; each has the next prime number of them
    row_multiple: int
    num_shards: int

    def __post_init__(self) -> None:
        set_fields(self, layers=tuple(self.layers))
        whole_number("ngram_size", self.size, 2)
        whole_number("ple_conv_kernel_size", self.conv_size, 2)
        if self.embed_dim % self.num_heads:
            raise ValueError(
                f"ple_embed_dim={self.embed_dim} must be a multiple of its {self.num_heads} heads"
            )

    @property
    def num_heads(self) -> int:
        return (self.size - 1) * self.heads_per_ngram

    def head_rows(self, layer: int) -> list[int]:
        first = self.layers.index(layer) * self.num_heads
        return _primes_from(self.least_rows, first + self.num_heads)[first:]

    def shard_shapes(self, layer: int) -> list[tuple[int, int]]:
        """The pieces that a layer's table is saved in."""
        total = round_up(sum(self.head_rows(layer)), self.row_multiple)
        size = -(-total // self.num_shards)
        return [
            (min(size, total - x), self.embed_dim // self.num_heads) for x in range(0, total, size)
        ]

    def num_parameters(self, hidden_size: int, num_streams: int) -> int:
        """In one layer, apart from its table."""
        width = num_streams * hidden_size
        return self.embed_dim * (width + hidden_size) + width * (3 + self.conv_size)


@functools.cache
def _primes_from(least: int, count: int) -> list[int]:
    numbers = itertools.count(max(least, 2))
    primes = (n for n in numbers if all(n % x for x in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(primes, count))
