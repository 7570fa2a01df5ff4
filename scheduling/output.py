"""A chunk as `OutputProcessor` hands it to a program that runs its own forward pass."""

from collections.abc import Sequence

import msgspec
import numpy as np

from scheduling.batch import Logprobs
from scheduling.capture import Layer
from scheduling.reader import Reader


class Output(msgspec.Struct, gc=False):
    """What one step produced for one request: its new tokens, and its new rows with their positions."""

    request_id: str
    reader: Reader
    token_ids: Sequence[int] = ()
    text: str = ""
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs | None] = ()
    finish_reason: str | None = None
    error: str | None = None
    positions: Sequence[int] = ()
    rows: np.ndarray | None = None  # [layers, positions, width], sharing memory with nothing
    dropped: int = 0

    @property
    def hidden(self) -> dict[Layer, np.ndarray]:
        """Each layer's `[rows, width]`; empty if this output has no rows."""
        return {} if self.rows is None else dict(zip(self.reader.format.layers, self.rows, strict=True))

    def absorb(self, earlier: "Output") -> None:
        """Take over an earlier output that had no rows."""
        self.token_ids = [*earlier.token_ids, *self.token_ids]
        self.text = earlier.text + self.text
        self.logprobs = [*earlier.logprobs, *self.logprobs]
        self.prompt_logprobs = [*earlier.prompt_logprobs, *self.prompt_logprobs]
        self.dropped += earlier.dropped
