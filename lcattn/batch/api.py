"""`run_batch`: checks its arguments, and starts a job."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from lcattn import distributed
from lcattn.batch.summary import BatchSummary
from lcattn.checkpoints.hub import DEFAULT_MODEL
from lcattn.checkpoints.text.chat_template import ChatOptions, Tools
from lcattn.engine.config import EngineArgs
from lcattn.engine.engine import Engine
from lcattn.engine.frontend.params import SamplingParams
from lcattn.files import local_path

type _Path = str | os.PathLike[str]


def run_batch(
    input: _Path,
    output: _Path,
    model: _Path = DEFAULT_MODEL,
    params: SamplingParams | None = None,
    *,
    raw: bool = False,
    tools: Tools | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    allow_special_tokens: bool = False,
    keep_fields: Sequence[str] = (),
    reasoning_parser: str | None = None,
    tool_call_parser: str = "auto",
    **options: Any,
) -> BatchSummary:
    """Answers the requests in `input`, appending to `output`. Running it again resumes.

    `params` gives the sampling fields that a line leaves out, and the next three arguments are
    those of `LLM.chat`. `raw` continues a `prompt` with no chat template. `keep_fields` names the
    fields of a line that are copied to its result. `reasoning_parser="think"` sets `<think>` text
    apart, and `tool_call_parser` names the form of tool calls if the template does not show it.
    `options` are the keyword arguments of `LLM`.
    """
    # Building the pydantic models takes a while, which only a job should pay.
    from lcattn.batch import index, job, records
    from lcattn.batch import output as output_file
    from lcattn.protocol.encoder import Parsers

    if not isinstance(model, str | os.PathLike):
        raise ValueError(
            f"model is a {type(model).__name__}, but a job must know it again when it resumes; "
            "give a folder or a hub id"
        )
    if not isinstance(params, SamplingParams | None):
        raise ValueError(f"params={params!r} must be a lcattn.SamplingParams")
    chat = ChatOptions(
        tools=tools,
        chat_template_kwargs=chat_template_kwargs,
        allow_special_tokens=allow_special_tokens,
    )
    if raw:
        chat.check_unused("the prompts are raw")
    keep = [keep_fields] if isinstance(keep_fields, str) else list(keep_fields)
    if taken := [name for name in keep if name in records.FIELDS]:
        raise ValueError(
            f"the field {taken[0]!r} cannot be kept, since results have one of that name; rename "
            "it, or move it into metadata"
        )
    started, source = time.perf_counter(), local_path(input)
    with (
        contextlib.closing(output_file.Output(local_path(output))) as results,
        contextlib.closing(index.Index()) as lines,
    ):
        distributed.on_first(lambda: results.claim(source))
        engine = Engine(model, EngineArgs(**options))
        parsers = Parsers.choose(engine.processor.prompts, reasoning_parser, tool_call_parser)
        work = job.Job(engine, params or SamplingParams(), parsers, lines, results)
        work.check(source, raw, chat, keep)
        work.resume()
        work.run()
    return dataclasses.replace(work.summary, seconds=time.perf_counter() - started)
