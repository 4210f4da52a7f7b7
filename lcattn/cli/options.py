"""The options that commands share, in groups."""

import dataclasses
import functools
import inspect
import json
import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from typer import Argument, Option

from lcattn import distributed
from lcattn.attn.patterns import ModelPattern, load_patterns
from lcattn.checkpoints.checkpoint import Checkpoint
from lcattn.checkpoints.hub import DEFAULT_MODEL
from lcattn.engine.config import EngineArgs
from lcattn.engine.frontend.params import SAMPLING_FIELDS, SamplingParams
from lcattn.engine.frontend.prompts import Prompts
from lcattn.engine.runner import program_cache
from lcattn.files import local_path, read_json, read_text
from lcattn.models.config import ModelConfig, with_quantization

PATTERNS_HELP = (
    "auto, dense, adaptive, vertical-slash, block-sparse, a-shape or sliding-window, with any "
    "arguments after a colon, as in adaptive:0.9 or sliding-window:4096,4. Or a pattern of your "
    "own, as module:Name."
)
ModelTag = Annotated[str | None, Argument(metavar="[MODEL]", help="Another way to give --model.")]
ContextFile = Annotated[Path | None, Option(help="A document to put before the prompt.")]
Raw = Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")]
AllowSpecialTokens = Annotated[
    bool,
    Option(
        "--allow-special-tokens",
        help="Read special tokens in messages and documents as control tokens, not as text.",
    ),
]


@dataclasses.dataclass(frozen=True)
class Source:
    model: Annotated[
        str, Option(help="A hub id, a Hugging Face folder, or a folder from `lcattn convert`.")
    ] = DEFAULT_MODEL
    dtype: Annotated[str, Option(help="auto (the checkpoint's), bfloat16, float16 or float32.")] = (
        "auto"
    )
    quantization: Annotated[
        str, Option(help="auto (the checkpoint's), or fp8 to quantize 16-bit weights as they load.")
    ] = "auto"
    revision: Annotated[str | None, Option(help="A hub model's branch, tag or commit.")] = None
    tokenizer: Annotated[
        str | None, Option(help="A hub id or a folder to take the tokenizer from.")
    ] = None
    adapter: Annotated[
        str | None, Option(help="A hub id or a folder with a LoRA adapter from PEFT.")
    ] = None

    def name(self, tag: str | None) -> str:
        if tag is not None and self.model not in (DEFAULT_MODEL, tag):
            raise ValueError(f"{tag} and --model {self.model} both name a model; give one")
        return tag or self.model

    def open(self) -> Checkpoint:
        return Checkpoint.open(self.model, self.revision, self.tokenizer, self.adapter)

    def config_of(self, checkpoint: Checkpoint) -> ModelConfig:
        return with_quantization(checkpoint.config.with_dtype(self.dtype), self.quantization)


@dataclasses.dataclass(frozen=True)
class Model(Source):
    kv_cache_dtype: Annotated[
        str, Option(help="auto (the model's dtype), or fp8 for a cache of one byte a number.")
    ] = "auto"
    attention_dtype: Annotated[
        str, Option(help="auto (the model's dtype), or fp8 for prefill on Hopper's fp8 cores.")
    ] = "auto"
    dual_chunk: Annotated[
        str, Option(help="CHUNK,LOCAL to read past the trained length; auto or off.")
    ] = "auto"
    max_model_len: Annotated[
        int | None, Option(help="The most tokens in a prompt and its answer.")
    ] = None
    prefill_step: Annotated[
        int | None,
        Option(
            "--prefill-step",
            "--max-num-batched-tokens",
            help="Prompt tokens per step; by default, what suits the memory.",
        ),
    ] = None
    tensor_parallel: Annotated[
        int,
        Option(
            "--tensor-parallel",
            "--tensor-parallel-size",
            "-tp",
            help="The devices to split the model over.",
        ),
    ] = 1
    context_parallel: Annotated[
        int,
        Option(
            "--context-parallel",
            "--context-parallel-size",
            help="The number of such splits that share each sequence.",
        ),
    ] = 1
    data_parallel: Annotated[
        int,
        Option(
            "--data-parallel",
            "--data-parallel-size",
            "-dp",
            help="The number of replicas, which share the requests.",
        ),
    ] = 1
    pipeline_parallel: Annotated[
        int,
        Option(
            "--pipeline-parallel",
            "--pipeline-parallel-size",
            "-pp",
            help="The number of stages that split a replica's layers.",
        ),
    ] = 1
    speculation: Annotated[
        str, Option(help="How tokens are drafted: auto, off, lookup, self or mtp.")
    ] = "auto"
    backend: Annotated[str, Option(help="auto, pallas, pallas-portable or xla.")] = "auto"

    def options(self, **others: Any) -> EngineArgs:
        return EngineArgs(**{k: v for k, v in vars(self).items() if k != "model"} | others)


@dataclasses.dataclass(frozen=True)
class Cache:
    cache_dir: Annotated[
        Path | None, Option(help="A folder that keeps prompts' pages for later runs.")
    ] = None
    cache_dir_gib: Annotated[
        float | None, Option(help="Its limit; by default 64, or half of the free space.")
    ] = None
    host_cache_gib: Annotated[
        float | None, Option(help="The host memory for documents that leave the device.")
    ] = None


@dataclasses.dataclass(frozen=True)
class Attention:
    attention: Annotated[str, Option(help=PATTERNS_HELP)] = "auto"
    patterns: Annotated[
        Path | None, Option(help="A per-head pattern file, in MInference's format.")
    ] = None

    def pattern(self) -> str | ModelPattern:
        if self.patterns is None:
            return named_pattern(self.attention)
        if self.attention != "auto":
            raise ValueError(
                f"--attention {self.attention} and --patterns both name a pattern; give one"
            )
        return load_patterns(self.patterns)


@dataclasses.dataclass(frozen=True)
class Chat:
    tools: Annotated[
        Path | None, Option(help="A JSON file with a list of tools for the chat template.")
    ] = None
    chat_template_kwargs: Annotated[
        str | None,
        Option(
            "--chat-template-kwargs",
            "--default-chat-template-kwargs",
            help="JSON for the chat template, as in '{\"enable_thinking\": false}'.",
        ),
    ] = None
    allow_special_tokens: AllowSpecialTokens = False

    def arguments(self) -> dict[str, Any]:
        """Those of `LLM.chat`."""
        text = self.chat_template_kwargs
        try:
            parsed = None if text is None else json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"--chat-template-kwargs {text} is not JSON ({error.msg}); write it like "
                """'{"enable_thinking": false}'"""
            ) from None
        tools = None if self.tools is None else read_json(self.tools, list)
        return vars(self) | {"tools": tools, "chat_template_kwargs": parsed}


@dataclasses.dataclass(frozen=True)
class Parsers:
    reasoning_parser: Annotated[
        str | None, Option(help="think, to move a thought to reasoning_content.")
    ] = None
    tool_call_parser: Annotated[
        str,
        Option(help="auto (from the chat template), hermes, mistral, llama3_json or qwen3_xml."),
    ] = "auto"


def document_tokens(prompts: Prompts, path: Path, allow_special_tokens: bool) -> np.ndarray:
    return prompts.plain(prompts.document(read_text(path), allow_special_tokens))


def context_text(prompts: Prompts, path: Path, allow_special_tokens: bool) -> str:
    """What goes before a question about the document in `--context-file`."""
    document = distributed.on_first(lambda: read_text(path))
    if not document.strip():
        raise ValueError(f"--context-file {path} is empty; give a file with some text")
    return f"{prompts.document(document, allow_special_tokens)}\n\n"


_FLAGS = {  # where a flag's type is not its field's
    "stop": (list[str] | None, " Repeatable."),
    "logit_bias": (list[str] | None, " As ID=AMOUNT; repeatable."),
    "stop_token_ids": (list[int] | None, " Repeatable."),
    "json_schema": (str | None, ""),
    "choice": (list[str] | None, " Repeatable."),
}


def _flag(field: dataclasses.Field) -> tuple[str, Any, Any]:
    kind, more = _FLAGS.get(field.name, (field.type, ""))
    name = field.name.replace("_", "-")
    option = Option(
        f"--{name}" + f"/--no-{name}" * (field.default is True), help=field.metadata["help"] + more
    )
    return field.name, Annotated[kind, option], field.default


_SamplingFlags: Any = dataclasses.make_dataclass("_SamplingFlags", map(_flag, SAMPLING_FIELDS))


class Sampling(_SamplingFlags):
    def params(self) -> SamplingParams:
        bias = None if self.logit_bias is None else dict(map(_bias_entry, self.logit_bias))
        fields: dict[str, Any] = vars(self) | {"logit_bias": bias}
        return SamplingParams(**fields)


def _bias_entry(text: str) -> tuple[int, float]:
    token, _, amount = text.partition("=")
    try:
        return int(token), float(amount)
    except ValueError:
        raise ValueError(f"--logit-bias {text} must be ID=AMOUNT, as in 42=-100") from None


Deterministic = Annotated[
    bool, Option("--deterministic", help="Tokens that depend on no batch, cache or restart.")
]


@dataclasses.dataclass(frozen=True)
class Hosts:
    coordinator: Annotated[
        str | None, Option(help="For several processes: the first one's HOST:PORT, or slurm.")
    ] = None
    num_processes: Annotated[int | None, Option(help="With a HOST:PORT, their number.")] = None
    process_id: Annotated[int | None, Option(help="With a HOST:PORT, this one's, from 0.")] = None

    def join(self) -> None:
        distributed.join(self.coordinator, self.num_processes, self.process_id)
        if jax.process_count() > 1 and jax.default_backend() == "cpu":
            # Gloo reports its connections on standard output, so Python's moves to a copy of it.
            sys.stdout = os.fdopen(
                os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors
            )
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of each dataclass argument as options, and passes the dataclass."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(kind := parameter.annotation) and isinstance(kind, type):
            groups[name] = kind
            parameters += inspect.signature(kind).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        for name, value in values.items():
            values[name] = local_path(value) if isinstance(value, Path) else value
        for name, kind in groups.items():
            values[name] = kind(**{x.name: values.pop(x.name) for x in dataclasses.fields(kind)})
        command(**values)

    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    vars(expanded)["__signature__"] = inspect.Signature(flat)
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return expanded


def named_pattern(text: str) -> str | ModelPattern:
    """Imports `module:Name`, from the current folder too. Other names are the engine's to read."""
    if not text.partition(":")[2].isidentifier():
        return text
    program_cache.use_folder(None)  # It could not tell when the user's code has changed.
    sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(text)
        if isinstance(found, type) and issubclass(found, ModelPattern):
            found = found()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        found = error
    if not isinstance(found, ModelPattern):
        raise ValueError(
            f"--attention {text} gave {found!r:.200}; name a pattern, or a subclass of "
            "lcattn.Pattern that needs no arguments, as module:Name"
        )
    return found
