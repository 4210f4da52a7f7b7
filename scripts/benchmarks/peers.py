"""The PyTorch programs that the benchmarks compare against."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention


class Peer(NamedTuple):
    run: Callable[[], None]  # Returns when the GPU has finished.
    output: Callable[[], jax.Array]


def flex_attention(q: jax.Array, k: jax.Array, v: jax.Array, indices: np.ndarray) -> Peer:
    """Compiled FlexAttention on block lists that start with the diagonal, the only block masked."""
    inputs = [torch.from_dlpack(x).transpose(1, 2).contiguous() for x in (q, k, v)]

    def block_lists(lists: np.ndarray) -> list[Any]:
        table = np.zeros((*lists.shape[:2], lists.shape[1]), np.int32)
        table[..., : lists.shape[2]] = np.maximum(lists, 0)
        return [
            torch.tensor(x[None], dtype=torch.int32).cuda() for x in ((lists >= 0).sum(-1), table)
        ]

    mask = flex.BlockMask.from_kv_blocks(
        *block_lists(indices[..., :1]),
        *block_lists(indices[..., 1:]),
        mask_mod=lambda batch, head, query, key: query >= key,
    )
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return _peer(lambda: compiled(*inputs, block_mask=mask, enable_gqa=True))


def flash_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> Peer:
    """PyTorch's FlashAttention 2, causal."""
    inputs = [torch.from_dlpack(x).transpose(1, 2) for x in (q, k, v)]

    def call() -> Any:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    return _peer(call)


def _peer(call: Callable[[], Any]) -> Peer:
    """For a call that returns [B, H, T, D]."""

    def attend() -> Any:
        out = call()
        torch.cuda.synchronize()
        return out

    def output() -> jax.Array:
        out = attend().transpose(1, 2).contiguous()
        torch.cuda.synchronize()
        return jnp.from_dlpack(out)

    return Peer(attend, output)


def transformers_prefill(config: dict[str, Any]) -> Callable[[np.ndarray], int]:
    """A function from a prompt to its first token, on a Transformers model with random weights."""
    import transformers

    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        ).eval()

    @torch.inference_mode()
    def first_token(prompt: np.ndarray) -> int:
        ids = torch.tensor(prompt[None], dtype=torch.long).cuda()
        return int(model(ids, use_cache=True, logits_to_keep=1).logits.argmax())

    return first_token
