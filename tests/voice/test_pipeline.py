"""configs/voice.yaml with its real models, launched as a user would."""

import base64
import difflib
import io
import re
import subprocess
import sys
import wave

import av
import numpy as np
import openai
import pytest
from typer.testing import CliRunner

from omni import RequestError
from omni.cli import app
from omni.config import ServerConfig
from omni.media.audio import decode_audio
from tests.media.files import audio_file, chat, part, tone
from tests.media.speech import RATE, said
from tests.servers import ROOT

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"
STORY = [
    "The train left the station early in the morning, and the children watched the fields go by.",
    "Their grandmother was waiting at the other end with a basket of apples.",
    "In the afternoon they walked along the river until they came to an old stone bridge.",
    "A fisherman told them that the water had never been so low.",
    "When the sun went down, they went home and made a fire in the kitchen.",
    "Everyone agreed that it had been the best day of the summer.",
    "The next morning it began to rain, and it did not stop for a week.",
    "So they stayed inside and read every book in the house.",
]


@pytest.fixture(scope="module")
def api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as api:
        yield api


@pytest.fixture(scope="module")
def speech():
    return {text: said(text) for text in (QUESTION, *STORY)}


@pytest.fixture(scope="module")
def question(speech):
    return audio_file(speech[QUESTION], RATE)


@pytest.fixture(scope="module")
def reference():
    import transformers

    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    return model, transformers.WhisperProcessor.from_pretrained(name)


def transcribe(api, file, **fields):
    return api.audio.transcriptions.create(model="whisper-1", file=("sound", file), **fields)


def hear(api, file, **fields):
    return transcribe(api, file, **fields).text


def noise(seconds, level):
    return level * np.random.default_rng(0).standard_normal(int(seconds * RATE), np.float32)


def likeness(first, second):
    return difflib.SequenceMatcher(None, *(re.sub(r"[^a-z]", "", text.lower()) for text in (first, second))).ratio()


def test_batched_transcripts_match_transformers_past_30_seconds_too(client, speech, reference):
    model, processor = reference
    story = np.concatenate([np.pad(speech[line], (0, RATE // 2)) for line in STORY])
    assert len(story) > 33 * RATE
    files = [audio_file(samples, RATE) for samples in (speech[QUESTION], story)]
    results = list(client.map([chat(part("audio", file)) for file in files], stages=["ears"]))
    for file, result in zip(files, results, strict=True):
        samples = decode_audio(file, 16_000, ServerConfig())
        is_long = len(samples) > 30 * 16_000
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        inputs = processor(samples, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True, **whole)
        tokens = model.generate(**inputs, task="transcribe", return_timestamps=is_long)
        assert result.text == processor.decode(tokens[0], skip_special_tokens=True).lstrip()
    assert likeness(results[1].text, " ".join(STORY)) > 0.95


def test_sound_without_speech_gives_no_text(api):
    for samples in (noise(5, 0), noise(5, 1e-3), noise(5, 0.1), tone(440, 2, RATE), noise(0.01, 0)):
        assert hear(api, audio_file(samples, RATE)) == ""
    transcript = transcribe(api, audio_file(noise(5, 0), RATE), response_format="verbose_json")
    assert (transcript.text, transcript.segments, transcript.duration) == ("", [], 5)


def test_faint_speech_is_not_taken_for_silence(api, speech):
    assert likeness(hear(api, audio_file(speech[STORY[-1]] * 0.003, RATE)), STORY[-1]) > 0.9


def test_silence_around_speech_adds_no_words_and_keeps_its_time(api, speech):
    said = speech[STORY[-1]]
    file = audio_file(np.concatenate([noise(59, 1e-3), said, noise(40, 0)]), RATE)
    transcript = transcribe(api, file, response_format="verbose_json", timestamp_granularities=["segment"])
    assert likeness(transcript.text, STORY[-1]) == 1
    [segment] = transcript.segments
    assert (segment.start, segment.end) == pytest.approx((59, 59 + len(said) / RATE), abs=1.5)
    assert transcript.duration == pytest.approx(99 + len(said) / RATE, abs=0.01)
    assert transcribe(api, file, response_format="srt").startswith(f"1\n00:00:{segment.start:06.3f}".replace(".", ","))


def test_segments_and_subtitles_match_transformers(api, speech, reference):
    model, processor = reference
    file = audio_file(np.concatenate([np.pad(speech[line], (0, RATE)) for line in STORY[3:5]]), RATE)
    samples = decode_audio(file, 16_000, ServerConfig())
    inputs = processor(samples, sampling_rate=16_000, return_tensors="pt")
    [row] = model.generate(**inputs, task="transcribe", return_timestamps=True, force_unique_generate_call=True)
    wanted = processor.tokenizer.decode(row.tolist(), output_offsets=True)["offsets"]
    logprobs = model(**inputs, decoder_input_ids=row[None, :-1]).logits[0].detach().log_softmax(-1)

    transcript = transcribe(api, file, response_format="verbose_json")
    openai.types.audio.TranscriptionVerbose.model_validate(transcript.to_dict())
    assert (transcript.language, len(wanted)) == ("english", 2)
    assert transcript.text == "".join(each["text"] for each in wanted).lstrip()
    for segment, each in zip(transcript.segments, wanted, strict=True):
        assert (segment.start, segment.end) == pytest.approx(each["timestamp"])
        assert segment.text.strip() == each["text"].strip() == processor.decode(segment.tokens).strip()
        assert segment.avg_logprob == pytest.approx(logprobs.gather(1, row[1:, None])[2:].mean().item(), abs=1e-4)
        assert segment.no_speech_prob == pytest.approx(logprobs[0, 50362].exp().item(), abs=1e-4)

    for name, demuxer in (("srt", "srt"), ("vtt", "webvtt")):
        with av.open(io.BytesIO(transcribe(api, file, response_format=name).encode()), format=demuxer) as subtitles:
            cues = [(cue.pts, cue.pts + cue.duration, bytes(cue).decode()) for cue in subtitles.demux() if cue.size]
        assert cues == [(*(round(1000 * at) for at in each["timestamp"]), each["text"].strip()) for each in wanted]


def test_prompt_guides_its_own_transcript_as_in_transformers(api, client, question, reference):
    model, processor = reference
    file, prompt = question, "all in lower case and with no full stop"
    inputs = processor(decode_audio(file, 16_000, ServerConfig()), sampling_rate=16_000, return_tensors="pt")
    tokens = model.generate(**inputs, task="transcribe", prompt_ids=processor.get_prompt_ids(prompt, "pt"))
    wanted = processor.decode(tokens[0], skip_special_tokens=True).lstrip()
    assert hear(api, file, prompt=prompt) == wanted != QUESTION
    asked = [{"prompt": prompt}, {}, {"prompt": " ".join(STORY * 4), "temperature": 0.01}]
    streams = [
        client.stream(chat(part("audio", file)), stages=["ears"], stage_options={"ears": each}) for each in asked
    ]
    guided, plain, long = ("".join(chunk.text for chunk in stream) for stream in streams)
    assert (guided, plain) == (wanted, QUESTION)
    assert likeness(long, QUESTION) > 0.9


def test_raw_pcm16_is_spoken_and_heard(api):
    sound = api.audio.speech.create(model="tts-1", voice={"id": "alloy"}, input=STORY[-1], response_format="pcm16")
    for file in (("sound.pcm", sound.content), ("sound", sound.content, sound.response.headers["content-type"])):
        assert likeness(api.audio.transcriptions.create(model="any", file=file).text, STORY[-1]) > 0.85
    spoken = {"data": base64.b64encode(sound.content).decode(), "format": "pcm16"}
    messages = chat({"type": "input_audio", "input_audio": spoken})
    reply = api.chat.completions.create(model="any", messages=messages, extra_body={"stages": ["ears"]})
    assert likeness(reply.choices[0].message.content, STORY[-1]) > 0.85


def test_every_format_gives_the_same_words(client, speech):
    # Not QUESTION: whisper-tiny mishears this voice's "What" with nothing above 4 kHz, however it is resampled.
    source = audio_file(speech[STORY[-1]], RATE)
    formats = [
        (16_000, "wav", "pcm_s16le", "mono"),
        (48_000, "wav", "pcm_s16le", "stereo"),
        (8_000, "wav", "pcm_s16le", "mono"),
        (44_100, "mp3", "libmp3lame", "mono"),  # PyAV 19.2 fails to write more than a second or so of stereo MP3
        (48_000, "flac", "flac", "mono"),
        (48_000, "ogg", "libopus", "mono"),
        (48_000, "webm", "libopus", "stereo"),
        (44_100, "ipod", "aac", "mono"),
    ]
    files = [audio_file(decode_audio(source, rate, ServerConfig()), rate, *rest) for rate, *rest in formats]
    results = client.map([chat(part("audio", file)) for file in files], stages=["ears"])
    assert [result.text.lower() for result in results] == [STORY[-1].lower()] * len(formats)


def test_spoken_question_gets_a_spoken_answer(api, question):
    spoken = {"type": "input_audio", "input_audio": {"data": base64.b64encode(question).decode(), "format": "wav"}}
    options = {"model": "any", "temperature": 0, "max_tokens": 24}
    audio = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
    reply = api.chat.completions.create(messages=chat(spoken), **options, **audio)
    typed = api.chat.completions.create(messages=chat(QUESTION), **options)
    answer = reply.choices[0].message.audio
    assert "Paris" in answer.transcript
    assert (answer.transcript, reply.usage) == (typed.choices[0].message.content, typed.usage)
    assert typed.choices[0].message.audio is None
    assert likeness(hear(api, base64.b64decode(answer.data)), answer.transcript) > 0.85


def test_streamed_reply_is_pcm_at_24_khz(api):
    options = {"model": "any", "temperature": 0, "max_tokens": 24, "modalities": ["text", "audio"], "stream": True}
    events = api.chat.completions.create(messages=chat(QUESTION), audio={"voice": "ash", "format": "pcm16"}, **options)
    deltas = [event.choices[0].delta.to_dict()["audio"] for event in events]
    samples = np.frombuffer(b"".join(base64.b64decode(delta["data"]) for delta in deltas), "<i2") / np.float32(2**15)
    assert likeness(hear(api, audio_file(samples, 24_000)), "".join(delta["transcript"] for delta in deltas)) > 0.85
    assert "expires_at" in deltas[-1]


def test_speech_comes_clause_by_clause_with_its_text_and_tokens(client):
    prompt, options = "One. Two. Three. Four.", {"max_tokens": 5}
    chunks, text_only = list(client.stream(prompt, **options)), client.generate(prompt, modalities=["text"], **options)
    assert len(chunks) > 1
    assert "".join(chunk.text for chunk in chunks) == text_only.text
    assert [token for chunk in chunks for token in chunk.token_ids] == text_only.token_ids
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert [chunk.prompt_token_ids for chunk in chunks] == [text_only.prompt_token_ids] + [None] * (len(chunks) - 1)
    for chunk in chunks:
        assert (chunk.sample_rate, chunk.data["audio"].dtype, chunk.data["audio"].ndim) == (RATE, np.float32, 1)
    assert (text_only.stage, text_only.data) == ("thinker", {})


def test_speech_route_speaks_its_input(api):
    text = "Good morning. The weather is fine today."
    sound = api.audio.speech.create(model="tts-1", voice="alloy", input=text)
    assert sound.response.headers["content-type"] == "audio/mpeg"
    events = list(api.audio.transcriptions.create(model="any", file=sound.content, language="en", stream=True))
    assert "".join(event.delta for event in events[:-1]) == events[-1].text
    assert likeness(events[-1].text, text) > 0.85
    fast = api.audio.speech.create(model="tts-1", voice="alloy", input=text, speed=4, response_format="pcm")
    assert 0 < len(fast.content) / 2 < 0.8 * len(decode_audio(sound.content, 24_000, ServerConfig()))


def test_bad_audio_requests_are_refused_by_name(api, client, question):
    speak = {"model": "any", "voice": "alloy", "input": "Hello."}
    listen = {"model": "any", "file": question}
    talk = {"model": "any", "messages": chat("Hi"), "audio": {"voice": "alloy", "format": "wav"}}
    for create, fields, words in [
        (api.audio.speech.create, speak | {"voice": "nobody"}, "speaker 'nobody' is unknown"),
        (api.audio.speech.create, speak | {"input": " "}, "not empty"),
        (api.audio.speech.create, speak | {"input": "a" * 5000}, "limit is 4096"),
        (api.audio.speech.create, speak | {"speed": 9}, "speed"),
        (api.audio.speech.create, speak | {"instructions": "Shout."}, "instructions is not supported"),
        (api.audio.transcriptions.create, {"model": "any", "file": question[:5000]}, "truncated"),
        (api.audio.transcriptions.create, {"model": "any", "file": question, "language": "xx"}, "language 'xx'"),
        (api.audio.transcriptions.create, listen | {"response_format": "diarized_json"}, "'diarized_json'"),
        (api.audio.transcriptions.create, listen | {"response_format": "srt", "stream": True}, "can't be streamed"),
        (api.audio.transcriptions.create, listen | {"timestamp_granularities": ["syllable"]}, "'syllable'"),
        (api.audio.transcriptions.create, listen | {"timestamp_granularities": ["segment"]}, "needs response_format"),
        (api.audio.transcriptions.create, listen | {"temperature": 1.5}, "<= 1.*temperature"),
        (api.audio.transcriptions.create, listen | {"prompt": "a" * 70_000}, "65536.*prompt"),
        (api.audio.transcriptions.create, listen | {"prompt": "<|endoftext|>"}, "plain text"),
        (api.audio.transcriptions.create, listen | {"file": ("odd.pcm", b"abc")}, "two for each sample"),
        (api.chat.completions.create, talk, "needs modalities"),
        (api.chat.completions.create, talk | {"modalities": ["text", "audio"], "stream": True}, "pcm16"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            create(**fields)
    with pytest.raises(RequestError, match="none of the stages"):
        client.generate("no sound", stages=["ears"])


def test_omni_run_takes_a_recording_and_saves_the_reply(server, question, tmp_path):
    (tmp_path / "in.wav").write_bytes(question)
    files = ["--audio", str(tmp_path / "in.wav"), "--out", str(tmp_path / "out.wav")]
    result = CliRunner().invoke(app, ["run", "--connect", server.address, "--max-tokens", "8", *files])
    assert "Paris" in result.output
    with wave.open(io.BytesIO((tmp_path / "out.wav").read_bytes())) as reply:
        assert f"audio: ({reply.getnframes()},) float32" in result.output
        assert reply.getframerate() == RATE


def test_probe_guard_example_stops_the_reply_about_food(smollm):
    output = subprocess.check_output([sys.executable, ROOT / "examples/probe_guard.py", smollm.address], text=True)
    assert re.findall(r"\((\w+)\)$", output, re.MULTILINE)[1:] == ["content_filter"]
    assert output.count("content_filter") == 1
