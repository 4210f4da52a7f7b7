"""`lcattn inspect`."""

import dataclasses
import json
from typing import Annotated, Any

import typer

from lcattn.attn import backends
from lcattn.attn.checks import real_number, whole_number
from lcattn.checkpoints.checkpoint import DEFAULT_MODEL, Checkpoint
from lcattn.cli import options
from lcattn.generation import memory
from lcattn.generation.llm import with_dtype
from lcattn.generation.memory import gib
from lcattn.generation.policy import MAX_LENGTH, Policy

_CARDS_GIB = {"H100": 79.1, "H200": 139.8}  # What CUDA reports, less its own context.


def inspect(
    model: options.Model = DEFAULT_MODEL,
    dtype: options.Dtype = "auto",
    attention: options.Attention = "auto",
    patterns: options.Patterns = None,
    dual_chunk: options.DualChunk = "auto",
    max_model_len: options.MaxModelLen = None,
    prefill_step: options.PrefillStep = None,
    memory_gib: Annotated[
        float | None,
        typer.Option(help="Plan for a GPU with this much memory, not for this machine."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what a model needs and what fits, from its config alone."""
    checkpoint = Checkpoint.open(model)
    config = with_dtype(checkpoint.config, dtype)
    pattern = options.pattern(attention, patterns)
    policy = Policy.choose(config, pattern, dual_chunk, lambda: checkpoint.patterns)
    length = policy.max_length if policy.max_length < MAX_LENGTH else config.max_position
    if max_model_len is not None:
        length = whole_number("--max-model-len", max_model_len, 2)
        policy.check_length(length, f"--max-model-len {length:,}")
    if prefill_step is not None:
        whole_number("--prefill-step", prefill_step, 1)

    device = backends.default_device()
    name, on_gpu, budget = device.device_kind, device.platform == "gpu", memory.free_bytes(device)
    if memory_gib is not None:
        name, on_gpu = f"a GPU of {memory_gib:g} GiB", True
        budget = _share_of(real_number("--memory-gib", memory_gib))
    fitting = memory.fit(policy, length, prefill_step, on_gpu, budget)
    layout = fitting or list(memory.layouts(policy, length, prefill_step, on_gpu))[-1]
    longest = {name: memory.longest_fit(policy, prefill_step, on_gpu, budget)}
    for card, size in _CARDS_GIB.items():
        longest[card] = memory.longest_fit(policy, prefill_step, True, _share_of(size))
    report = {
        "model": model,
        "dtype": config.dtype,
        "parameters": config.num_parameters,
        "num_layers": config.num_layers,
        "num_q_heads": config.num_q_heads,
        "num_kv_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "windows": config.windows,
        "rope": dataclasses.asdict(config.rope),
        "dual_chunk": policy.dual_chunk and dataclasses.asdict(policy.dual_chunk),
        "pattern": str(policy.for_prompt(length)),
        "backend": backends.choose_backend(config.dtype, config.head_dim)._asdict(),
        "weight_bytes": memory.weight_bytes(config),
        "cache_bytes_per_token": memory.cache_bytes_per_token(config),
        "max_model_len": length,
        "prefill_step": layout.prefill_step,
        "cache_bytes": layout.cache_bytes,
        "peak_bytes": layout.peak_bytes,
        "device": name,
        "available_bytes": memory.usable(budget),
        "fits": fitting is not None,
        "longest_sequence": longest,
    }
    print(json.dumps(report, indent=2) if as_json else _as_table(report, policy))


def _share_of(card_gib: float) -> int:
    return int(card_gib * 2**30 * memory.FULL_MEMORY_FRACTION)


def _as_table(report: dict[str, Any], policy: Policy) -> str:
    windows = [size for size in report["windows"] if size is not None]
    verdict = "fits" if report["fits"] else "does not fit"
    rows = {
        "Model": report["model"],
        "Shape": "{num_layers} layers, {num_q_heads} query and {num_kv_heads} KV heads of {head_dim}".format(
            **report
        ),
        "Windows": f"{max(windows):,} tokens in {len(windows)} layers" if windows else "none",
        "Positions": policy.config.rope,
        "Dual chunk": policy.dual_chunk or "off",
        "Pattern": report["pattern"],
        "Back end here": "{name}: {reason}".format(**report["backend"]),
        "Weights": f"{gib(report['weight_bytes'])} ({report['parameters']:,} parameters, {report['dtype']})",
        "Cache per token": f"{report['cache_bytes_per_token']:,} bytes",
        f"At {report['max_model_len']:,} tokens": (
            f"cache {gib(report['cache_bytes'])}, peak {gib(report['peak_bytes'])} in steps of "
            f"{report['prefill_step']:,}; {verdict} in {gib(report['available_bytes'])} on {report['device']}"
        ),
    }
    for device, tokens in report["longest_sequence"].items():
        rows[f"Longest on {device}"] = f"{tokens:,} tokens" if tokens else "the weights do not fit"
    width = max(map(len, rows))
    return "\n".join(f"{label:{width}}  {value}" for label, value in rows.items())
