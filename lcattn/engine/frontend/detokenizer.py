"""Turns generated tokens into text that is safe to stream."""

import codecs
import itertools
from collections.abc import Collection, Sequence

from lcattn.checkpoints.text.tokenizer import Tokenizer

_MAX_CHARACTER_BYTES = 4


class Detokenizer:
    """Decodes token by token, holding back half a character or the start of a stop string.

    It decodes the tokens' bytes. The `tokenizers` library's own stream sees only text, and so
    cannot tell a real U+FFFD from half a character.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: Sequence[int],
        stop: Sequence[str],
        shown: Collection[str] = (),
        min_tokens: int = 0,
    ) -> None:
        """The text continues that of the tokens `before`, which are none for a chat answer.

        It leaves out special tokens, apart from those `shown`. No stop string ends it before
        `min_tokens`.
        """
        self._tokenizer, self._stop, self._shown = tokenizer, stop, shown
        self._min_tokens = min_tokens
        last = [x for x in before[-_MAX_CHARACTER_BYTES:] if x not in tokenizer.special_tokens]
        self._bytes_before = b"".join(map(tokenizer.token_bytes, last))
        self._continues = any(token not in tokenizer.special_tokens for token in before)
        self.restart()

    def drop_unfinished_character(self) -> None:
        """A grammar describes the answer alone, so the prompt's last bytes must not join it."""
        self._bytes_before = b""
        self.restart()

    def restart(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(self._bytes_before)  # A prompt of ids can end inside a character.
        self._at_start = not self._continues
        self._held = ""
        self._is_shown: list[bool] = []  # for each character held
        self._length = 0
        self.spans: list[tuple[int, int]] = []  # the characters that each token wrote, or began
        self.pieces: list[str] = []
        self.stopped = False

    def add(self, token: int) -> None:
        start = self._length
        if (special := self._tokenizer.special_tokens.get(token)) is None:
            self._hold(self._utf8.decode(self._bytes_of(token)), is_shown=True)
        elif special in self._shown or any(special in stop for stop in self._stop):
            self._hold(special, is_shown=special in self._shown)
        is_partial = special is None and bool(self._utf8.getstate()[0])
        self.spans.append((start, self._length + is_partial))
        self._release(final=False)

    def close(self) -> None:
        """Releases what is held. The bytes of an unfinished last character are dropped."""
        if not self.stopped:
            self._release(final=True)

    def _bytes_of(self, token: int) -> bytes:
        data = self._tokenizer.token_bytes(token)
        at_start, self._at_start = self._at_start, self._at_start and not data
        # Some tokenizers put a space before every text, and take it off again when they decode.
        if at_start and not self._tokenizer.decode([token]).startswith(" "):
            return data.removeprefix(b" ")
        return data

    def _hold(self, text: str, *, is_shown: bool) -> None:
        self._held += text
        self._length += len(text) * is_shown
        self._is_shown += [is_shown] * len(text)

    def _release(self, *, final: bool) -> None:
        text = self._held
        can_stop = len(self.spans) >= self._min_tokens
        if found := [at for stop in self._stop if can_stop and (at := text.find(stop)) >= 0]:
            self.stopped, end = True, min(found)
        elif final or not self._stop:
            end = len(text)
        else:
            ends = (text[n:] for n in range(len(text)))
            starts = (
                n for n, x in enumerate(ends) if any(s.startswith(x) and s != x for s in self._stop)
            )
            end = next(starts, len(text))
        if piece := "".join(itertools.compress(text[:end], self._is_shown)):
            self.pieces.append(piece)
        self._held, self._is_shown = text[end:], self._is_shown[end:]
