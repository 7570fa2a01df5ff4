"""Every error that omni-serve raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class OmniError(Exception):
    """The base class of omni-serve's errors."""


class RequestError(OmniError):
    """The request was refused. If `retryable`, a limit was reached, and the same request may pass later.

    `retry_after_s` is how much later, if the server can tell.
    """

    def __init__(self, message: str, *, retryable: bool = False, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after_s = retry_after_s


class ForbiddenError(RequestError):
    """Only an admin's key may do this."""


class PromptTooLongError(RequestError):
    """The prompt and `max_tokens` don't fit the model's context or the KV cache."""


class ProgramError(RequestError, ValueError):
    """A function can't be traced into a program, or a file holds none."""


class ServerError(OmniError):
    """The server failed or went away."""


class StateOverflowError(RequestError, ServerError):
    """A state is too large for the dtype that the capture asked for. The request is at fault, but it had begun."""


class UnavailableError(ServerError):
    """The server is starting, stopping or gone, which is no fault of the request."""


class LaunchError(ServerError):
    """The server can't start. The message is one line that names the cause."""


def needs_extra(subject: str, extra: str) -> str:
    """The message of an error. The project isn't on PyPI, so only a path installs it."""
    return f'{subject} needs the extra `{extra}`: in a clone of omni-serve, run pip install ".[{extra}]"'


@contextmanager
def reraising(
    caught: type[Exception] | tuple[type[Exception], ...], kind: type[Exception], about: str = ""
) -> Iterator[None]:
    """Turns an error of the `caught` types into a `kind`, whose message begins with `about`."""
    try:
        yield
    except caught as error:
        raise kind(f"{about}: {error}" if about else str(error)) from None
