"""`lcattn inspect`."""

import dataclasses
import json
import math
from typing import Annotated, Any

import numpy as np
from typer import Option

from lcattn import distributed
from lcattn.attn import backends
from lcattn.attn.api import uses_fp8
from lcattn.attn.backends.xla import XLA
from lcattn.checkpoints.stored_head import StoredHead
from lcattn.checks import real_number, whole_number
from lcattn.cli import layouts, options
from lcattn.engine.config import EngineConfig, backend_for, cache_dtype
from lcattn.engine.layout import MAX_DEVICES, Layout
from lcattn.engine.memory import card_memory, prediction
from lcattn.engine.memory.prediction import gib
from lcattn.engine.scheduler.policy import MAX_LENGTH, Policy
from lcattn.models.config import ModelConfig, cached_head_dim, head_sizes
from lcattn.models.decoder import cache_specs
from lcattn.models.sharding import Shards, valid_counts

_CARDS_GIB = {"12 GiB": 11.6, "24 GiB": 23.5, "48 GiB": 44.4, "H100": 79.1, "H200": 139.8}
"""About what CUDA reports: less its own context, and on 48 GiB less error correction."""

_LONG_STEP = 4096
"""The very longest sequence leaves memory only for short prefill steps, which starve a GPU."""


def inspect(
    *,
    model: options.Model,
    attention: options.Attention,
    memory_gib: Annotated[
        float | None, Option(help="Plan for GPUs with this much memory, not for this machine.")
    ] = None,
    devices: Annotated[
        int | None, Option(help="Compare the ways to use this many devices, and recommend one.")
    ] = None,
    devices_per_host: Annotated[int, Option(help="How many of those share a host.")] = 8,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what a model needs on each device and what fits, from its config alone."""
    checkpoint = model.open()
    config = model.config_of(checkpoint)
    policy = Policy.choose(config, attention.pattern(), model.dual_chunk, checkpoint)
    config = policy.config
    layout = Layout.checked(*(getattr(model, name) for name in Layout._fields))
    max_model_len, prefill_step = model.max_model_len, model.prefill_step
    length = policy.max_length if policy.max_length < MAX_LENGTH else checkpoint.config.max_position
    if max_model_len is not None:
        length = whole_number("--max-model-len", max_model_len, 2)
        policy.check_length(length, f"--max-model-len {length:,}")
    if prefill_step is not None:
        whole_number("--prefill-step", prefill_step, 1)

    shards = layout.shards(config, length=max_model_len)

    device = distributed.default_device()
    name, on_gpu, budget = (
        device.device_kind,
        device.platform == "gpu",
        distributed.free_bytes([device]),
    )
    cache = cache_dtype(model.kv_cache_dtype)
    here = backend_for(config, model.backend, device)
    engine = EngineConfig(
        policy=policy,
        shards=shards,
        cache_specs=cache_specs(config),
        on_gpu=on_gpu,
        chosen=here,
        cache_dtype=cache,
        in_fp8=uses_fp8(model.attention_dtype, XLA),
        max_model_len=max_model_len,
        prefill_step=prefill_step,
    )
    if model.speculation == "mtp":
        head = StoredHead.find(checkpoint, policy.config, model.quantization, progress=True)
        engine = engine.with_head(head.config)
    planned = backends.for_planning(model.backend, config.dtype, *head_sizes(config))
    on_cards = dataclasses.replace(engine, on_gpu=True, chosen=planned)
    if memory_gib is not None:
        name, engine = f"a GPU of {memory_gib:g} GiB", on_cards
        budget = _share_of(real_number("--memory-gib", memory_gib))
    fitting = prediction.fit(engine, length, budget)
    plan = fitting or list(prediction.plans(engine, length))[-1]
    targets = {name: (engine, budget)}
    targets |= {card: (on_cards, _share_of(size)) for card, size in _CARDS_GIB.items()}
    longest, longest_in_long_steps = {}, {}
    for target, (settings, room) in targets.items():
        longest[target] = prediction.longest_fit(settings, room)
        settings = dataclasses.replace(settings, prefill_step=prefill_step or _LONG_STEP)
        longest_in_long_steps[target] = prediction.longest_fit(settings, room)
    even = [n for n in valid_counts(config) if (Shards(config, n).attention.heads >= 0).all()]
    report = {
        "model": model.model,
        "dtype": config.dtype,
        "quantization": sorted({str(format) for _, format in config.weight_formats}),
        "kv_cache_dtype": "fp8" if engine.cache_dtype else config.dtype,
        "parameters": config.num_parameters,
        "num_layers": config.num_layers,
        "num_q_heads": config.num_q_heads,
        "num_kv_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "num_experts": config.experts and config.experts.num_experts,
        "experts_per_token": config.experts and config.experts.top_k,
        "latent_dim": config.latent and cached_head_dim(config),
        "recurrent_layers": config.recurrent.layers if config.recurrent else (),
        "windows": config.windows,
        "rope": dataclasses.asdict(config.rope),
        "no_rope_layers": config.no_rope_layers,
        "dual_chunk": policy.dual_chunk and dataclasses.asdict(policy.dual_chunk),
        "pattern": str(policy.for_prompt(length)),
        "backend": here.choice._asdict(),
        **layout._asdict(),
        "valid_tensor_parallel": list(valid_counts(config)),
        "unpadded_tensor_parallel": even,
        "weight_bytes": plan.weight_bytes,
        "cache_bytes_per_token": sum(engine.cache_bytes_per_token) // shards.context_count,
        "state_bytes_per_sequence": engine.state_bytes,
        "indexer": config.indexer and dataclasses.asdict(config.indexer),
        "ngram_table_bytes": _table_bytes(config),
        "max_model_len": length,
        "prefill_step": plan.prefill_step,
        "cache_bytes": plan.cache_bytes,
        "peak_bytes": plan.peak_bytes,
        "device": name,
        "available_bytes": prediction.usable(budget),
        "fits": fitting is not None,
        "ways_to_fit": [] if fitting else prediction.ways_to_fit(engine, length, budget),
        "longest_sequence": longest,
        "longest_sequence_in_long_steps": longest_in_long_steps,
    }
    if devices is not None:
        count = whole_number("--devices", devices, 1, MAX_DEVICES)
        per_host = whole_number("--devices-per-host", devices_per_host, 1, MAX_DEVICES)
        report["layouts"] = layouts.compare(engine, count, per_host, length, budget)
    print(json.dumps(report, indent=2) if as_json else _as_table(report, policy))


def _table_bytes(config: ModelConfig) -> int:
    if (ngrams := config.ngrams) is None:
        return 0
    sizes = (math.prod(shape) for n in ngrams.layers for shape in ngrams.shard_shapes(n))
    return sum(sizes) * np.dtype(config.dtype).itemsize


def _share_of(card_gib: float) -> int:
    return int(card_gib * 2**30 * card_memory.full_fraction(card_gib * 2**30))


def _as_table(report: dict[str, Any], policy: Policy) -> str:
    config, windows = policy.config, [size for size in report["windows"] if size is not None]
    verdict = "fits" if report["fits"] else "does not fit"
    count = report["tensor_parallel"] * report["context_parallel"] * report["pipeline_parallel"]
    each = f" on each of {count}" if count > 1 else ""
    unrotated = f"; none in {len(config.no_rope_layers)} layers" if config.no_rope_layers else ""
    heads = f"{config.num_q_heads} query and {config.num_kv_heads} KV heads of {config.head_dim}"
    if config.latent:
        heads = (
            f"{config.num_q_heads} heads of {config.head_dim} on a latent of {report['latent_dim']}"
        )
    experts = ", {experts_per_token} of {num_experts} experts" if config.experts else ""
    rows = {
        "Model": f"{report['model']} ({config.num_parameters:,} parameters, {config.dtype})",
        "Shape": f"{config.num_layers} layers, {heads}{experts.format(**report)}",
        "Windows": f"{max(windows):,} tokens in {len(windows)} layers" if windows else "none",
        "Positions": f"{config.rope}{unrotated}",
        "Dual chunk": policy.dual_chunk or "off",
        "Pattern": report["pattern"],
        "Back end here": "{name}: {reason}".format(**report["backend"]),
        "Tensor parallel": (
            f"1 to {report['valid_tensor_parallel'][-1]}; no head is padded on "
            + ", ".join(map(str, report["unpadded_tensor_parallel"]))
        ),
        "Weights": "; ".join([gib(report["weight_bytes"]) + each, *report["quantization"]]),
        "Cache per token": (
            f"{report['cache_bytes_per_token']:,} bytes{each}, in {report['kv_cache_dtype']}"
        ),
        f"At {report['max_model_len']:,} tokens": (
            f"cache {gib(report['cache_bytes'])}, peak {gib(report['peak_bytes'])}{each} in steps "
            f"of {report['prefill_step']:,}; {verdict} in {gib(report['available_bytes'])} on "
            + report["device"]
        ),
    }
    if layers := report["recurrent_layers"]:
        size = report["state_bytes_per_sequence"] / 2**20
        rows["Recurrent state"] = f"{size:,.1f} MiB a sequence{each}, in {len(layers)} layers"
    if config.indexer is not None:
        rows["Pattern"] = "its own indexer's {budget:,} keys, in blocks of {block_size}".format(
            **report["indexer"]
        )
    if size := report["ngram_table_bytes"]:
        rows["N-gram table"] = f"{gib(size)} in {config.dtype}, mapped on the host"
    if report["ways_to_fit"]:
        rows["To make it fit"] = ", or ".join(report["ways_to_fit"])
    for device, tokens in report["longest_sequence"].items():
        text = f"{tokens:,} tokens" if tokens else "the weights do not fit"
        if 0 < (fewer := report["longest_sequence_in_long_steps"][device]) < tokens:
            text += f"; faster with --max-model-len {fewer} --prefill-step {_LONG_STEP}"
        rows[f"Longest on {device}"] = text
    width = max(map(len, rows))
    table = "\n".join(f"{label:{width}}  {value}" for label, value in rows.items())
    return f"{table}\n\n{layouts.as_table(report['layouts'])}" if "layouts" in report else table
