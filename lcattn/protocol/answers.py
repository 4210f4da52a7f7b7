"""Splits a chat answer into reasoning, content and tool calls, whole or as it is streamed."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from lcattn.protocol.logprobs import Span
from lcattn.protocol.tool_calls import FORMATS, Call, CallFormat, Tools

THINK, MISTRAL_THINK = ("<think>", "</think>"), ("[THINK]", "[/THINK]")


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]
    spans: Sequence[Span] = ()  # where the content lies in the whole answer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """What to look for in an answer."""

    call_format: str | None = None
    tools: Tools = dataclasses.field(default_factory=dict)
    thinks: bool = False
    think_tags: Sequence[str] = THINK
    in_thought: bool = False  # whether the prompt has opened the thought

    @property
    def form(self) -> CallFormat | None:
        return FORMATS[self.call_format] if self.call_format and self.tools else None

    @property
    def markers(self) -> tuple[str, ...]:
        """The text must keep these, even if they are special tokens."""
        return (self.form.markers if self.form else ()) + tuple(self.think_tags) * self.thinks

    def split(self, text: str) -> Parts:
        return Splitter(self).feed(text, final=True)


class Splitter:
    """Holds back what may be the start of a marker. Calls come out when the answer ends."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._held = reading, ""
        self._place: Literal["start", "thought", "content", "calls"]
        self._place = "start" if reading.thinks else "content"
        self._follows_marker = False  # If so, the whitespace that comes next is dropped.
        self._has_content, self._length = False, 0

    @property
    def decided(self) -> int:
        """The characters before this have been given out, or dropped."""
        return self._length - len(self._held)

    def feed(self, text: str, *, final: bool) -> Parts:
        self._held += text
        self._length += len(text)
        if self._place == "start":
            self._look_for_thought(final)
        reasoning = self._take_thought(final) if self._place == "thought" else ""
        content = self._take_content(final) if self._place == "content" else ""
        spans = [(self.decided - len(content), self.decided)]
        if self._place != "calls" or not final:
            return Parts(reasoning, content, [], spans)
        assert self._reading.form is not None
        calls, others = self._reading.form.read(self._held, self._reading.tools)
        rest = "".join(self._held[start:end] for start, end in others)
        left = len(rest := rest.rstrip() if calls else rest)
        for start, end in others:
            spans.append((self.decided + start, self.decided + min(end, start + left)))
            left -= end - start
        return Parts(reasoning, content + rest, calls, spans)

    def _look_for_thought(self, final: bool) -> None:
        start, tag = self._held.lstrip(), self._reading.think_tags[0]
        if start != tag and tag.startswith(start) and not final:
            return
        self._place = "content"
        if start.startswith(tag) or self._reading.in_thought:
            self._held = start.removeprefix(tag)
            self._place, self._follows_marker = "thought", True

    def _take_thought(self, final: bool) -> str:
        self._trim()
        thought, found, rest = self._held.partition(tag := self._reading.think_tags[1])
        if not found:
            return self._take_up_to(tag, final)
        self._held, self._place, self._follows_marker = rest, "content", True
        return thought.rstrip()

    def _take_content(self, final: bool) -> str:
        self._trim()
        if (form := self._reading.form) is None:
            return self._take(len(self._held))
        if form.opener:
            content, found, _ = self._held.partition(form.opener)
        else:
            content, found = "", "{" * (not self._has_content and self._held.lstrip()[:1] == "{")
        if found:
            self._place = "calls"
            return self._take(len(content.rstrip()))
        content = self._take_up_to(form.opener, final)
        self._has_content |= bool(content)
        return content

    def _trim(self) -> None:
        if self._follows_marker:
            self._held = self._held.lstrip()
            self._follows_marker = not self._held

    def _take_up_to(self, marker: str, final: bool) -> str:
        """All that is held, less a possible start of `marker` and the whitespace before it."""
        if final:
            return self._take(len(self._held))
        partial = max(n for n in range(len(marker) + 1) if self._held.endswith(marker[:n]))
        return self._take(len(self._held[: len(self._held) - partial].rstrip()))

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken
