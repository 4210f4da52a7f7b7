"""The settings of the parts that only some families have: MoE, and MLA."""

import dataclasses

from lcattn.checks import set_fields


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
