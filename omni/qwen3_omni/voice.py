"""Who speaks, and how the talker picks its codes."""

from typing import Annotated

import msgspec
from msgspec import Meta

from scheduling.sampling import Sampling


class Voice(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The defaults are those of transformers' `generate`."""

    speaker: str = "ethan"
    max_frames: Annotated[int, Meta(ge=1)] = 4095
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.9
    top_k: Annotated[int, Meta(ge=0)] = 50
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.05
    seed: int | None = None

    @property
    def first_code_sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
        )

    @property
    def later_code_sampling(self) -> Sampling:
        """The code predictor is greedy when the talker is. Otherwise the model fixes its settings."""
        seed = None if self.seed is None else ~self.seed  # or it would draw the first codes' noise again
        return Sampling(temperature=float(self.temperature > 0), top_k=50, top_p=0.8, seed=seed)
