"""Reads a Hugging Face config's `quantization_config`, or refuses it by name."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, NoReturn

from lcattn.fp8 import FP8
from lcattn.models.names import (
    HEAD,
    WRAPPED_PREFIXES,
    Architecture,
    checkpoint_names,
    linear_modules,
    with_wrapper,
)
from lcattn.models.quantization.formats import WeightFormat, WeightFormats
from lcattn.models.quantization.known_fields import check_fields

type _Fields = Mapping[str, Any]

KEYS = ("quantization_config", "compression_config", "quantization")


class Scheme(NamedTuple):
    """How one matrix lies in a checkpoint."""

    layout: Literal["plain", "fp8", "packed", "gptq", "gptq_v2", "awq"]
    format: WeightFormat
    scale_rows: int | None = 1  # the rows that share their scales; None for all of them


class Schemes(NamedTuple):
    """Both take a matrix's name, as in `model.layers.0.self_attn.q_proj`."""

    scheme_of: Callable[[str], Scheme | None]
    skips: Callable[[str], bool]  # Whether the config leaves it unquantized. The tensors decide.

    def expected(self, name: str) -> Scheme | None:
        return None if self.skips(name) else self.scheme_of(name)


def read(config: _Fields) -> Schemes | None:
    fields = next(filter(None, map(config.get, KEYS)), None)
    if fields is None:
        return None
    if not isinstance(fields, Mapping):
        _refuse("quantization_config", fields, "an object")
    readers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "gptq": _gptq, "awq": _awq}
    method = fields.get("quant_method", "compressed-tensors" if "config_groups" in fields else None)
    check_fields(_one_of("quant_method", method, *readers), fields)
    _one_of("method", fields.get("method") or method, method)
    return readers[method](fields)


def formats(scheme_of: Callable[[str], Scheme | None], config: Architecture) -> WeightFormats:
    """The formats of those of a decoder's modules that have a scheme."""
    found = []
    for module in linear_modules(config):
        names = checkpoint_names(module, config)
        try:
            each = [scheme and scheme.format for scheme in map(scheme_of, names)]
        except re.error as error:
            raise ValueError(f"quantization_config has a bad pattern {error.pattern!r}") from None
        if len(set(each)) > 1:
            if len(names) > 3:  # Of many experts, one of each kind is enough.
                names = [names[each.index(kind)] for kind in dict.fromkeys(each)]
                each = list(dict.fromkeys(each))
            kinds = "; ".join(str(x or "not quantized") for x in each)
            raise ValueError(
                f"{', '.join(names)} run as one matrix, but are quantized differently ({kinds}); "
                "quantize them alike"
            )
        if each[0] is not None:
            found.append((module, each[0]))
    return tuple(found)


def _fp8(fields: _Fields) -> Schemes:
    _one_of("fmt", fields.get("fmt") or "e4m3", "e4m3")
    _one_of("scale_fmt", fields.get("scale_fmt") or "float", "float", "ue8m0")  # powers of two
    _one_of("expert_dtype", fields.get("expert_dtype") or "fp8", "fp8")
    _one_of("activation_scheme", fields.get("activation_scheme") or "dynamic", "dynamic", "static")
    scheme = Scheme("fp8", WeightFormat(FP8), scale_rows=None)
    if (block := fields.get("weight_block_size")) is not None:
        rows, columns = _block("weight_block_size", block)
        scheme = Scheme("fp8", WeightFormat(FP8, columns), rows)
    skipped = [*_names(fields, "modules_to_not_convert"), *_names(fields, "ignored_layers"), HEAD]
    return Schemes(lambda _: scheme, lambda name: _holds_any(name, skipped))


def _awq(fields: _Fields) -> Schemes:
    _one_of("bits", fields.get("bits"), 4)
    for key in ("version", "format", "checkpoint_format"):
        _one_of(key, str(fields.get(key) or "gemm").lower(), "gemm")
    if fields.get("backend") == "llm-awq":  # It packs in another order.
        _refuse("backend", "llm-awq", "AutoAWQ's")
    _one_of("pack_dtype", fields.get("pack_dtype") or "int32", "int32")
    _one_of("zero_point", fields.get("zero_point", True), True)
    scheme = Scheme("awq", WeightFormat("int4", _group_size(fields), has_zeros=True))
    skipped = [*_names(fields, "modules_to_not_convert"), HEAD]
    return Schemes(lambda _: scheme, lambda name: _holds_any(name, skipped))


def _gptq(fields: _Fields) -> Schemes:
    version = fields.get("checkpoint_format") or fields.get("format") or "gptq"
    layout = _one_of("checkpoint_format", version, "gptq", "gptq_v2")
    _one_of("is_marlin_format", fields.get("is_marlin_format") or False, False)
    _one_of("pack_dtype", fields.get("pack_dtype") or "int32", "int32")
    rules = _objects(fields, "dynamic")
    for changes in rules.values():
        check_fields("gptq", changes)
        for key in changes.keys() & {"format", "checkpoint_format", "pack_dtype"}:
            _one_of(f"a dynamic rule's {key}", changes[key], version, "int32")

    def scheme_of(name: str) -> Scheme:
        changes = (x for rule, x in rules.items() if _matches(rule.removeprefix("+:"), name))
        own = {**fields, **next(changes, {})}
        bits, group_size = _one_of("bits", own.get("bits"), 4, 8), _group_size(own)
        has_order = bool(own.get("desc_act")) and group_size is not None
        has_zeros = not own.get("sym", True)
        return Scheme(layout, WeightFormat(f"int{bits}", group_size, has_zeros, has_order))

    def skips(name: str) -> bool:
        excluded = any(_matches(rule[2:], name) for rule in rules if rule.startswith("-:"))
        return excluded or (name == HEAD and not fields.get("lm_head"))

    return Schemes(scheme_of, skips)


def _compressed_tensors(fields: _Fields) -> Schemes:
    sparsity = fields.get("sparsity_config") or {}
    if not isinstance(sparsity, Mapping) or sparsity.get("format", "dense") != "dense":
        _refuse("sparsity_config", sparsity, "the format dense")
    by_target = {
        target: _compressed_group(group, fields.get("format"))
        for group in _objects(fields, "config_groups").values()
        if group.get("weights")
        for target in _names(group, "targets")
    }
    # As in compressed-tensors: exact names, then regexes alphabetically, then the class.
    targets = sorted(by_target, key=lambda target: ("re:" in target, target))

    def names_it(patterns: list[str], name: str) -> bool:
        return any(
            _matches(x[3:], name) if x.startswith("re:") else x in _spellings(name)
            for x in patterns
        )

    def scheme_of(name: str) -> Scheme | None:
        return by_target.get(next((x for x in targets if names_it([x], name)), "Linear"))

    ignored = _names(fields, "ignore")
    return Schemes(scheme_of, lambda name: "Linear" in ignored or names_it(ignored, name))


def _compressed_group(group: _Fields, default_format: Any) -> Scheme:
    weights = group["weights"]
    if not isinstance(weights, Mapping):
        _refuse("weights", weights, "an object")
    check_fields("config_groups", group)
    check_fields("weights", weights)
    stored = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
    is_packed = _one_of("format", group.get("format") or default_format, *stored) == stored[-1]
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    _one_of("weights' type", kind, *(("int4", "int8") if is_packed else ("float8", "int8")))
    _one_of("weights' dynamic", weights.get("dynamic") or False, False)

    strategy = _one_of("strategy", weights.get("strategy"), "tensor", "channel", "group", "block")
    rows, columns = (None if strategy == "tensor" else 1), None
    if strategy == "group":
        columns = _group_size(weights)
    if strategy == "block":
        rows, columns = _block("block_structure", weights.get("block_structure"))
    format = WeightFormat(
        FP8 if kind == "float8" else kind,
        columns,
        has_zeros=not weights.get("symmetric", True),
        has_order=weights.get("actorder") in ("group", "dynamic", True),
    )
    if format.dtype == FP8 and format.has_zeros:
        _refuse("fp8 weights' symmetric", False, "True")
    return Scheme("packed" if is_packed else "plain", format, rows)


def _spellings(name: str) -> list[str]:
    """A config may name a matrix with a wrapper's prefix, and not the one that its files have."""
    return [name, *(with_wrapper(name, prefix) for prefix in WRAPPED_PREFIXES)]


def _matches(pattern: str, name: str) -> bool:
    return any(re.match(pattern, spelling) for spelling in _spellings(name))


def _holds_any(name: str, parts: list[str]) -> bool:
    """Whether it has one of them as whole words: `mlp.gate` is not in `mlp.gate_proj`."""
    spellings = [f".{spelling}." for spelling in _spellings(name)]
    return any(f".{part.strip('.')}." in spelling for part in parts for spelling in spellings)


def _group_size(fields: _Fields) -> int | None:
    size = fields.get("group_size", 128)
    return None if size == -1 else size


def _block(key: str, value: Any) -> tuple[int, int]:
    match value:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    _refuse(key, value, "two sizes, as in [128, 128]")


def _names(fields: _Fields, key: str) -> list[str]:
    names = fields.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        _refuse(key, names, "a list of names")
    return names


def _objects(fields: _Fields, key: str) -> dict[str, Any]:
    objects = fields.get(key) or {}
    if not isinstance(objects, dict) or not all(isinstance(x, dict) for x in objects.values()):
        _refuse(key, objects, "an object of objects")
    return objects


def _one_of(key: str, value: Any, *allowed: Any) -> Any:
    if value not in allowed:
        _refuse(key, value, " or ".join(map(repr, allowed)))
    return value


def _refuse(key: str, value: Any, way_out: str) -> NoReturn:
    raise ValueError(
        f"quantized weights with {key}={value!r:.80} are not supported; use {way_out}, or the "
        "model's 16-bit checkpoint"
    )
