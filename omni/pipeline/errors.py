"""Errors that say which stage they came from."""

from omni.errors import OmniError, RequestError, ServerError


def blamed_on(stage: str, error: OmniError, *, may_retry: bool = True) -> OmniError:
    message = f"stage {stage!r}: {error}"
    if isinstance(error, RequestError):
        return type(error)(message, retryable=error.retryable and may_retry)
    return ServerError(message)
