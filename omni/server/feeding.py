"""Hands a live request's input to the talker that speaks it."""

from typing import TYPE_CHECKING, cast

from omni.backends.interface import Backend
from omni.program.computation import Computation
from omni.transport.streams import InputQueue
from scheduling.request import RequestState

if TYPE_CHECKING:
    from omni.backends.step_loop import StepLoop
    from omni.models.speech.talker import Hearing


def feed(backend: Backend, request: RequestState, computation: Computation, inputs: InputQueue) -> None:
    """All that has come. Only the step loop runs talkers."""
    hearing = cast("Hearing", computation.utterance)
    while not request.finished and (content := inputs.take()) is not None:
        try:
            num_fed = hearing.hear(content.get("named_hidden", {}), is_last="finish_reason" in content)
        except ValueError as error:
            return backend.finish(request, "error", str(error))
        if num_fed is None:
            return backend.finish(request, "stop")
        cast("StepLoop", backend).scheduler.feed(request, num_fed)
    return None
