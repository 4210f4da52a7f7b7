"""Turns generated tokens into text that is safe to stream."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 8


class Detokenizer:
    """Decodes token by token, holding back half a character or the start of a stop string."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stop: Sequence[str]
    ) -> None:
        self._decode, self._stop = decode, stop
        # A token's text can depend on those before it, such as whether it starts with a space.
        self._prompt_end = list(prompt[-_CONTEXT_TOKENS:])
        self.restart()

    def restart(self) -> None:
        self._context = self._prompt_end
        self._waiting: list[int] = []
        self._held = ""
        self.pieces: list[str] = []
        self.stopped = False

    def add(self, token: int) -> None:
        self._waiting.append(token)
        if (text := self._new_text()) and not text.endswith(_INCOMPLETE):
            self._context, self._waiting = self._waiting, []
            self._release(text, final=False)

    def close(self) -> None:
        """Releases what is held. The bytes of an unfinished last character are dropped."""
        if not self.stopped:
            self._release(self._new_text().rstrip(_INCOMPLETE), final=True)

    def _new_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._waiting)
        return after[len(before) :] if after.startswith(before) else self._decode(self._waiting)

    def _release(self, new: str, *, final: bool) -> None:
        text = self._held + new
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped, end = True, min(found)
        elif final:
            end = len(text)
        else:
            starts = (
                n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self._stop)
            )
            end = next(starts, len(text))
        self._held = text[end:]
        if end:
            self.pieces.append(text[:end])
