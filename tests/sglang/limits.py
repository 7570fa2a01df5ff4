"""What a relay would report, for tests of the backend alone."""

from omni.backends.sglang.relay_messages import Limits
from omni.program.compile import compile_capture
from omni.program.computation import Computation
from omni.program.readout import Readout
from scheduling.delivery.reader import Reader
from scheduling.request import RequestState

LIMITS = Limits(
    num_layers=2,
    hidden_size=8,
    vocab_size=100,
    context_length=100,
    kv_cache_tokens=100,
    max_prompt_tokens=100,
    stop_token_ids=[],
    dtype="float32",
    device="cpu",
)


def add_request(backend, channel, name, prompt_length, options):
    """As the server would, for a request with one reader, but its rows need no room in the buffer."""
    prompt, capture = [0] * prompt_length, options.capture
    readout = compile_capture(backend.info, capture) if capture else Readout()
    positions = capture.select(prompt_length) if capture else ()
    reader = Reader(
        channel, readout.format._replace(no_rows=None), positions, include_last=bool(capture and capture.include_last)
    )
    request = RequestState(name, prompt, options.max_tokens, [reader])
    backend.add(request, Computation(name, prompt, options, readouts={readout.format.key: readout}))
    return request
