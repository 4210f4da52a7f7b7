"""The PyTorch programs that the benchmarks compare against."""

import functools
import time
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
    run: Callable[[], Any]  # Its result has `block_until_ready`.
    outputs: Callable[[], list[jax.Array]]


class _Queued:
    def block_until_ready(self) -> None:
        torch.cuda.synchronize()


def flex_attention(indices: np.ndarray, *arrays: jax.Array) -> Peer:
    """Compiled FlexAttention on block lists that start with the diagonal, the only block masked."""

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
    return _flex(arrays, block_mask=mask)


def flex_with_mods(mods_of: Callable[[Any], dict[str, Any]], *arrays: jax.Array) -> Peer:
    """`mods_of` takes an array library, and gives a `mask_mod` and any `score_mod`."""
    with torch.device("cuda"):
        mods, length = mods_of(torch), arrays[0].shape[1]
    mask = torch.compile(flex.create_block_mask)(mods["mask_mod"], None, None, length, length)
    return _flex(arrays, block_mask=mask, score_mod=mods.get("score_mod"))


def _flex(arrays: tuple[jax.Array, ...], **options: Any) -> Peer:
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    call = functools.partial(compiled, **options, enable_gqa=True)
    return _attention(call, [_by_head(x).contiguous() for x in arrays])


def flash_attention(*arrays: jax.Array, kernel: Any = SDPBackend.FLASH_ATTENTION) -> Peer:
    """PyTorch's FlashAttention 2, causal."""

    def call(*qkv: Any) -> Any:
        with sdpa_kernel(kernel):
            return scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)

    return _attention(call, list(map(_by_head, arrays)))


cudnn_attention = functools.partial(flash_attention, kernel=SDPBackend.CUDNN_ATTENTION)
"""For values of another head size, which JAX does not pass to cuDNN."""


def delta_rule(*arrays: jax.Array) -> Peer:
    """flash-linear-attention's, for q, k, v, g and beta."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v, g, beta = map(_tensor, arrays)
    return _peer(lambda: chunk_gated_delta_rule(q, k, v, g=g, beta=beta, output_final_state=True))


def flash_attention_3_in_fp8(*arrays: jax.Array) -> Peer:
    """vLLM's build, causal. It gets operands that are already rounded."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    q, k, v = (_tensor(x)[0].to(torch.float8_e4m3fn) for x in arrays)
    ends = torch.tensor([0, len(q)], dtype=torch.int32).cuda()
    sizes = (len(q), ends) * 2
    return _peer(lambda: [flash_attn_varlen_func(q, k, v, *sizes, causal=True, fa_version=3)[None]])


def grouped_product(x: jax.Array, stack: jax.Array, sizes: np.ndarray) -> Peer:
    rows, matrices = _tensor(x), _tensor(stack).transpose(1, 2)
    ends = torch.tensor(sizes.cumsum(), dtype=torch.int32).cuda()
    return _peer(lambda: [torch._grouped_mm(rows, matrices, offs=ends)])


def int4_products(
    rows: int, shape: tuple[int, int, int], group_size: int, calls: int
) -> Callable[[], Any]:
    """A CUDA graph of products with random matrices [count, outputs, inputs], taken in turn."""
    count, outputs, inputs = shape
    with torch.device("cuda"):
        x = torch.randn(rows, inputs, dtype=torch.bfloat16)
        quantized = torch.randint(256, (count, outputs, inputs // 2), dtype=torch.uint8)
        scales = torch.rand(count, inputs // group_size, outputs, 2, dtype=torch.bfloat16)
    packed, graph = (
        [torch._convert_weight_to_int4pack(x, 8) for x in quantized],
        torch.cuda.CUDAGraph(),
    )
    torch._weight_int4pack_mm(x, packed[0], group_size, scales[0])
    with torch.cuda.graph(graph):
        for n in range(calls):
            torch._weight_int4pack_mm(x, packed[n % count], group_size, scales[n % count])
    return _peer(lambda held=(x, packed, scales): graph.replay()).run  # type: ignore[misc]


def _tensor(x: jax.Array) -> Any:
    return torch.from_dlpack(x.block_until_ready())


def _by_head(x: jax.Array) -> Any:
    return _tensor(x).transpose(1, 2)


def _attention(call: Callable[..., Any], tensors: list[Any]) -> Peer:
    """Given a cotangent after q, k and v, it also runs the backward pass."""
    qkv, cotangents = [x.requires_grad_(len(tensors) > 3) for x in tensors[:3]], tensors[3:]

    def attend() -> list[Any]:
        out = call(*qkv)
        gradients = torch.autograd.grad(out, qkv, cotangents) if cotangents else ()
        return [x.detach().transpose(1, 2) for x in (out, *gradients)]

    return _peer(attend)


def _peer(call: Callable[[], Any]) -> Peer:
    def run() -> _Queued:
        call()
        return _Queued()

    def outputs() -> list[jax.Array]:
        tensors = [x.contiguous() for x in call()]
        torch.cuda.synchronize()
        return list(map(jnp.from_dlpack, tensors))

    return Peer(run, outputs)


def transformers_model(config: dict[str, Any]) -> Callable[[np.ndarray, int], tuple[float, float]]:
    """From a prompt and a number of new tokens to the seconds until the first, and for each other.

    The model has random weights.
    """
    import transformers

    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        ).eval()

    @torch.inference_mode()
    def generate(prompt: np.ndarray, new_tokens: int) -> tuple[float, float]:
        ids, cache, times = prompt.tolist(), None, [time.perf_counter()]
        for _ in range(new_tokens):
            inputs = torch.tensor([ids]).cuda()
            result = model(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
            ids, cache = [int(result.logits.argmax())], result.past_key_values
            times.append(time.perf_counter())
        first, *others = np.diff(times)
        return first, float(np.median(others or 0))

    return generate
