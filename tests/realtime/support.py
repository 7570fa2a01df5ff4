"""The `openai` client's realtime interface. Every event that comes is validated against that package's types."""

import base64
import json
from contextlib import contextmanager

import numpy as np
import openai
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from omni.media.audio_streams import Resampler
from tests.media.speech import RATE, said

EVENT = TypeAdapter(RealtimeServerEvent)
MANUAL = {"input": {"turn_detection": None}}
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"


def sound(*parts, rate=24_000):
    """Each part is a sentence, seconds of silence, or samples."""
    pieces = [said(part) if isinstance(part, str) else part for part in parts]
    pieces = [np.zeros(int(piece * RATE), np.float32) if np.isscalar(piece) else piece for piece in pieces]
    return Resampler(rate).push(np.concatenate(pieces), RATE)


def pcm(samples):
    return (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()


class Talk:
    def __init__(self, connection):
        self.connection = connection
        self.events = []

    def send(self, kind, **fields):
        self.connection.send({"type": kind, **fields})

    def until(self, *kinds):
        while True:
            self.events.append(event := json.loads(self.connection.recv_bytes()))
            EVENT.validate_python(event, strict=True)
            if event["type"] in kinds:
                return event
            assert event["type"] != "error", event

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def joined(self, kind):
        return "".join(event["delta"] for event in self.of(f"{kind}.delta"))

    def audio(self):
        return b"".join(base64.b64decode(event["delta"]) for event in self.of("response.output_audio.delta"))

    def update(self, **session):
        self.connection.session.update(session={"type": "realtime", **session})
        return self.until("session.updated")["session"]

    def append(self, data, size=4801):  # an odd size, so that pieces end inside a sample
        for start in range(0, len(data), size):
            self.connection.input_audio_buffer.append(audio=base64.b64encode(data[start : start + size]).decode())

    def speak(self, *parts):
        self.append(pcm(sound(*parts)))

    def write(self, text, **fields):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        self.connection.conversation.item.create(item=item, **fields)
        return self.until("conversation.item.done")["item"]["id"]

    def respond(self, **response):
        self.connection.response.create(response=response)
        return self.until("response.done")["response"]

    def retrieve(self, item_id):
        self.connection.conversation.item.retrieve(item_id=item_id)
        return self.until("conversation.item.retrieved")["item"]

    def refusal(self, kind, **fields):
        self.send(kind, event_id="mine", **fields)
        error = self.until("error")["error"]
        assert error["event_id"] == "mine"
        return error["message"]


@contextmanager
def talk_to(url, key="none", headers=None, **session):
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as api,
        api.realtime.connect(model="gpt-realtime", extra_headers=headers or {}) as connection,
    ):
        talk = Talk(connection)
        talk.until("session.created")
        if session:
            talk.update(**session)
        yield talk


def text_of(response):
    [part] = response["output"][0]["content"]
    return part.get("transcript", part.get("text"))
