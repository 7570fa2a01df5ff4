"""Which requests a long text becomes."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np
import pytest

from omni.client.chunks import Chunk
from omni.options.speech import SpeechInfo
from omni.pipeline.clauses import first_passage
from omni.pipeline.recital import Recital

RATE, BYTES_A_SECOND = 100, 12
DIA = SpeechInfo(RATE, 9, invents_voices=True, max_seconds=35.7)
CHINESE = "\u706b\u8f66\u5f88\u65e9\u5c31\u5f00\u4e86\u3002"
SENTENCE = "The train left the station early in the morning, and the children watched the fields go by. "


class SlowSpeaker:
    def __init__(self):
        self.asked = []

    @asynccontextmanager
    async def stream(self, text, ref_text="", **_):
        async def chunks():
            yield Chunk(finish_reason="stop").with_data(audio=np.zeros(RATE * len(text.encode()) // BYTES_A_SECOND))

        self.asked.append((ref_text, text))
        yield chunks()


def requests_for(*texts, **options):
    async def say(recital):
        for text in texts:
            reasons = [chunk.finish_reason async for chunk in recital.say(text)]
            assert reasons == [None] * (len(reasons) - 1) + ["stop"]

    asyncio.run(say(Recital(speaker := SlowSpeaker(), DIA, options)))
    return speaker.asked


@pytest.mark.parametrize("text", [SENTENCE * 9, "word " * 200, CHINESE * 60, "x" * 900])
@pytest.mark.parametrize("options", [{}, {"ref_audio": b"", "ref_text": SENTENCE * 4}])
def test_every_word_is_said_in_one_voice_and_each_passage_fits_beside_its_reference(text, options):
    asked = requests_for(text, **options)
    assert "".join(passage for _, passage in asked).replace(" ", "") == text.replace(" ", "")
    assert {reference for reference, _ in asked[1:]} == {options.get("ref_text", asked[0][1])}
    assert max(len("".join(pair).encode()) for pair in asked) / BYTES_A_SECOND < DIA.max_seconds


def test_each_speaker_of_a_dialogue_keeps_a_voice():
    asked = requests_for("[S1] Good morning, ", "dear. ", "[S2] Hello to you. ", "And goodbye. ", "[S1] So soon?")
    both = "[S1] Good morning, [S2] Hello to you."
    assert asked[1:3] == [("[S1] Good morning,", "[S1] dear."), ("[S1] Good morning,", "[S2] Hello to you.")]
    assert asked[3:] == [(both, "[S2] And goodbye."), (both, "[S1] So soon?")]


def test_a_passage_ends_with_a_clause_if_it_can():
    assert first_passage(SENTENCE * 2, 120) == SENTENCE
    assert first_passage(SENTENCE, 20) == "The train left the "
