"""Failures, as OpenAI's error bodies."""

import logging
import traceback
from typing import Self

from fastapi.responses import Response

from lcattn.protocol.responses import Error, ErrorResponse

logger = logging.getLogger("lcattn.server")

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of(cls, error: Exception) -> Self:
        """What the client is told of an error. One that is our own fault is also logged."""
        if isinstance(error, cls):
            return error
        if isinstance(error, ValueError):
            return cls(400, str(error))
        if isinstance(error, FloatingPointError):
            return cls(500, str(error))
        frames = "".join(traceback.format_tb(error.__traceback__))  # Its message may hold a prompt.
        logger.error("A request failed with %s:\n%s", type(error).__name__, frames)
        return cls(500, f"the server failed with {type(error).__name__}; its log has the place")

    def body(self) -> str:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self).encode(errors="backslashreplace").decode()
        error = Error(message=message, type=_TYPES.get(self.status, kind), code=self.code)
        return ErrorResponse(error=error).model_dump_json()

    def response(self) -> Response:
        return Response(self.body(), self.status, _HEADERS.get(self.status), "application/json")
