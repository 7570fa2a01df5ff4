"""What a client needs to know of a model that speaks."""

import re
import reprlib

import msgspec

from scheduling.capture import Layer

QWEN_SAMPLE_RATE = 24_000  # its omni models' checkpoints don't state it
SPEAKER_MARK = re.compile(r"\[S\d\]")  # as Dia's dialogues have them
REFERENCE_SECONDS = 0.5, 30.0  # the shortest and the longest recording of a voice to clone


class SpeechInfo(msgspec.Struct, frozen=True):
    sample_rate: int
    frame_width: int  # of `data["codes"]`
    speakers: list[str] = []  # the default one first
    invents_voices: bool = False  # given no reference, it takes another voice each time
    thinker_layers: list[Layer] = []  # of a talker: those that it must be sent, in place of a text
    max_seconds: float = 0  # of sound that its context holds, with any reference

    def speaker_named(self, name: str) -> str:
        """As the model spells it."""
        if (own := next((each for each in self.speakers if each.lower() == name.lower()), None)) is None:
            known = ", ".join(sorted(self.speakers)) or "none, so give ref_audio to choose a voice"
            raise ValueError(f"speaker {reprlib.repr(name)} is unknown: this model has {known}")
        return own
