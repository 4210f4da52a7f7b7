"""The settings of the parts that only some families have: MoE, MLA and recurrent layers."""

import dataclasses

from lcattn.checks import set_fields, whole_number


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
