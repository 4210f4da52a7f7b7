"""Turns a request into what the engine takes, for batch jobs and the server alike."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from lcattn.checkpoints.text.chat_template import ChatOptions, Tools
from lcattn.engine.frontend.params import SamplingParams
from lcattn.engine.frontend.processor import Processor
from lcattn.engine.frontend.prompts import Prompts
from lcattn.engine.sampling.constraints import answer_rule
from lcattn.protocol import tool_calls, xml_calls
from lcattn.protocol.answers import MISTRAL_THINK, THINK, Reading
from lcattn.protocol.grammar import ToolRules, chat_grammar
from lcattn.protocol.requests import ChatRequest, Object

_PROMPT_END = 16  # tokens, enough to hold an opening of a thought


class Item(NamedTuple):
    prompt: np.ndarray
    sampling: dict[str, Any]
    is_chat: bool
    model: Any = None
    reading: Reading = Reading()
    tools: ToolRules = ToolRules()

    def grammar(self, processor: Processor, params: SamplingParams) -> str | None:
        """None if the sampling fields say all that there is to say."""
        content, tools = answer_rule(params.json_schema, params.regex, params.choice), self.tools
        has_other_parts = self.reading.thinks or self.reading.form is not None
        if not tools.constrains and (content is None or not has_other_parts):
            return None

        grammars = processor.grammars
        with contextlib.suppress(ValueError):
            grammars.constraint(
                grammar := chat_grammar(self.reading, tools, content, grammars.marker)
            )
            return grammar
        # The tools that are not strict may then take any arguments.
        loose = {name: {"type": "object"} for name in tools.schemas if name not in tools.strict}
        tools = dataclasses.replace(tools, schemas={**tools.schemas, **loose})
        return chat_grammar(self.reading, tools, content, grammars.marker)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parsers:
    """How answers are read: by the name of a reasoning parser, and a key of `FORMATS`."""

    reasoning: str | None = None
    call_format: str | None = None
    think_tags: tuple[str, str] = THINK

    @classmethod
    def choose(cls, prompts: Prompts, reasoning: str | None, tool_call: str) -> "Parsers":
        if reasoning not in (None, "think"):
            raise ValueError(f"reasoning_parser={reasoning!r} must be 'think', or left out")
        sources = prompts.tokenizer("").templates.sources.values() if prompts.can_chat else ()
        return cls(
            reasoning=reasoning,
            call_format=tool_calls.format_of(sources, tool_call),
            think_tags=MISTRAL_THINK if MISTRAL_THINK[0] in "".join(sources) else THINK,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatEncoder:
    prompts: Prompts
    chat: ChatOptions  # the job's or server's own, which a request adds to
    parsers: Parsers = dataclasses.field(default_factory=Parsers)

    def conversation_of(self, body: ChatRequest) -> list[Object]:
        return body.conversation()

    def encode_chat(self, body: ChatRequest) -> Item:
        options = self.options(body.tools, body.template_arguments(self.prompts.template_reads))
        options = dataclasses.replace(
            options,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        )
        if body.tool_choice == "none":
            options = dataclasses.replace(options, tools=None)
        rules = ToolRules.of(options.tools, body.tool_choice, body.parallel_tool_calls is not False)
        if rules.constrains and self.parsers.call_format is None:
            raise ValueError(
                "tool_choice, strict and parallel_tool_calls need the form of this model's tool "
                "calls, and its template has none that lcattn knows; leave them out, or name one "
                "with --tool-call-parser"
            )
        ids = self.prompts.chat(self.conversation_of(body), options)
        return Item(
            ids,
            body.sampling(),
            not body.continue_final_message,
            body.model,
            self.reading(ids, rules),
            rules,
        )

    def options(self, tools: Tools | None, arguments: Object | None) -> ChatOptions:
        return dataclasses.replace(
            self.chat,
            tools=tools or self.chat.tools,
            chat_template_kwargs={**(self.chat.chat_template_kwargs or {}), **(arguments or {})},
        )

    def reading(self, prompt: np.ndarray, tools: ToolRules) -> Reading:
        thinks = self.parsers.reasoning is not None
        end = self.prompts.tokenizer("a conversation").decode(prompt[-_PROMPT_END:])
        is_xml = self.parsers.call_format == "qwen3_xml"
        return Reading(
            call_format=self.parsers.call_format if tools.schemas else None,
            tools={
                name: xml_calls.types_of(x) if is_xml else {} for name, x in tools.schemas.items()
            },
            thinks=thinks,
            think_tags=self.parsers.think_tags,
            in_thought=thinks and end.rstrip().endswith(self.parsers.think_tags[0]),
        )
