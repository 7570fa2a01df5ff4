"""Errors in OpenAI's shape."""

import logging
from typing import Any

from omni.errors import OmniError, PromptTooLongError, RequestError

logger = logging.getLogger("omni")


class HttpError(RequestError):
    """A refusal with a status of its own."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body. A 500 is a bug in the gateway, and is logged."""
    message, code = str(error), None
    if isinstance(error, HttpError):
        status, code = error.status, error.code
    elif isinstance(error, PromptTooLongError):
        status, code = 400, "context_length_exceeded"
    elif isinstance(error, RequestError):
        status, code = (429, "rate_limit_exceeded") if error.retryable else (400, None)
    elif isinstance(error, OmniError):
        status = 503
    else:
        logger.error("an HTTP request failed", exc_info=error)
        status, message = 500, f"the gateway failed with {type(error).__name__}: the server's log has the cause"
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}
