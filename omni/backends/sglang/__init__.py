"""SGLang schedules and executes. A plugin runs our executor on its ranks, and their rows go to our splitter.

    backend.py --StartRequest, Cancel, Hold--> relay.py --> SGLang's tokenizer manager --> its schedulers
        ^-----------Updates (tokens), Reply---'                                           |
        '-----------StepRows (pieces and rows)------------------- ranks/, from the first --'

Only engine.py and ranks/ import SGLang.
"""

from omni.backends.interface import Backend, BackendContext


def load(context: BackendContext) -> Backend:
    from omni.backends.sglang import (
        startup,
    )  # it is slow to import, and each of SGLang's processes imports this package

    return startup.load(context)
