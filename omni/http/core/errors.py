"""Errors in OpenAI's shape, and the id under which a request's failure is logged."""

import logging
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omni.errors import ForbiddenError, OmniError, PromptTooLongError, RequestError, ServerError, UnavailableError
from omni.transport.usage import Usage

logger = logging.getLogger("omni")

_MAX_CHARS = 500


@dataclass
class RequestLog:
    route: str
    is_socket: bool = False
    usage: Usage = field(default_factory=Usage)  # of all the requests that it makes of the server
    has_begun: bool = False  # whether it has made one
    has_error: bool = False  # which may come after a 200
    given_id: str = ""  # the caller's `X-Request-Id`, which is sent back
    # Sent if the caller gave none. A route submits under this id, or replaces it with its reply's.
    request_id: str = field(default_factory=lambda: new_id("req"))

    @property
    def shown_id(self) -> str:
        return self.given_id or self.request_id

    def write_failure(self, status: int, error: Exception) -> None:
        # The path and the cause may hold the caller's text, so they are quoted: neither can begin a line of its own.
        route, cause = self.route[:_MAX_CHARS], str(error)[:_MAX_CHARS]
        traceback = error if status == 500 else None
        name = f"{self.request_id}, or {self.given_id!r}," if self.given_id else self.request_id
        logger.warning("request %s (%r) failed with %d: %r", name, route, status, cause, exc_info=traceback)


current_request: ContextVar[RequestLog] = ContextVar("current_request")


class HttpError(RequestError):
    """An error of the gateway's, with a status of its own."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Report(NamedTuple):
    status: int
    error: dict[str, Any]  # OpenAI's error object


def report(error: Exception) -> Report:
    """Logs the error, and describes it for the caller. A 500 is a bug in the gateway."""
    message, code = str(error), None
    if isinstance(error, HttpError):
        status, code = error.status, error.code
    elif isinstance(error, ForbiddenError):
        status, code = 403, "permission_denied"
    elif isinstance(error, PromptTooLongError):
        status, code = 400, "context_length_exceeded"
    elif isinstance(error, RequestError):
        status, code = (429, "rate_limit_exceeded") if error.retryable else (400, None)
    elif isinstance(error, OmniError):
        status = 503
    else:
        status, message = 500, f"the gateway failed with {type(error).__name__}: the server's log has the cause"
    # What failed in the server is in the log already, under the same id.
    log = current_request.get()
    if not isinstance(error, ServerError) or isinstance(error, UnavailableError):
        log.write_failure(status, error)
    log.has_error = True
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return Report(status, {"message": message, "type": kind, "param": None, "code": code})


def new_id(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"
