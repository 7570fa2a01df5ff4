"""SmolVLM through a real server: the published weights, and tiny ones where the weights don't matter."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoProcessor,
    Idefics3ForConditionalGeneration,
)
from transformers.video_utils import VideoMetadata

from omni import Capture, Engine, RequestError
from omni.checkpoint import Checkpoint
from omni.config import ServerConfig
from omni.http.gateway import Gateway
from omni.kernels import kernels_for
from omni.media.video import decode_frames
from omni.models import load_model
from omni.models.multimodal.encoder import ModelEncoder
from omni.models.multimodal.processor import load_processor
from tests.media.files import audio_file, chat, decode_video, image_file, part, picture, tone, video_file
from tests.servers import serve_in_thread
from tests.tiny_models import assert_rows_match

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TOKEN_ID = 49190


class Reference:
    def __init__(self, name):
        self.processor = AutoProcessor.from_pretrained(name)
        self.processor.image_processor = AutoImageProcessor.from_pretrained(name, backend="pil")
        self.model = Idefics3ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)

    @torch.no_grad()
    def check(self, result, messages, **image_options):
        """`result` is greedy, and holds every layer at every position."""
        images = [each["image"] for each in messages[0]["content"] if each["type"] == "image"]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self.processor(text=text, images=images or None, return_tensors="pt", **image_options)
        assert result.prompt_token_ids == inputs.input_ids[0].tolist()
        inputs["input_ids"] = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
        del inputs["attention_mask"]
        output = self.model(**inputs, output_hidden_states=True)
        assert result.token_ids == output.logits[0, len(result.prompt_token_ids) - 1 :].argmax(1).tolist()
        for layer, rows in enumerate(output.hidden_states[:-1]):
            assert_rows_match(result.hidden[layer], rows[0])


def shape(colour):
    image = Image.new("RGB", (160, 120), "white")
    ImageDraw.Draw(image).ellipse((40, 20, 120, 100), colour)
    return part("image", image)


def test_published_model_matches_transformers_on_two_images():
    two = chat("Compare ", shape("red"), shape("blue"), "What colour is the second circle?")
    options = {"max_tokens": 5, "capture": Capture("all"), "media_options": {"split": False}}
    with Engine(SMOLVLM, device="cpu", max_num_batched_tokens=48, kv_cache_tokens=1024) as engine:
        result = engine.generate(two, **options)
    Reference(SMOLVLM).check(result, two, do_image_splitting=False)


def test_published_smolvlm2_matches_transformers_on_an_image_and_a_clip():
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    circles = [shape(colour)["image"] for colour in ("red", "red", "blue", "blue")]
    clip, question = video_file(circles, 2), "What colour is the circle?"
    options = {"max_tokens": 5, "capture": Capture([15, "final"])}
    with serve_in_thread(model=name, device="cpu", max_num_batched_tokens=48, kv_cache_tokens=1024) as client:
        still = client.generate(chat(shape("red"), question), media_options={"split": False}, **options)
        moving = client.generate(chat(part("video", clip), question), **options)
    assert "red" in still.text.lower() and moving.media[0].grids == [(8, 8)] * 2
    processor = load_processor(Checkpoint.open(name))
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    frames = np.stack(list(decode_frames(clip, lambda _: range(4), ServerConfig())))
    sampling = {"video_metadata": [VideoMetadata(4, 2.0, duration=2.0)]}
    cases = (still, shape("red"), {"do_image_splitting": False}), (moving, part("video", frames), sampling)
    for result, medium, own in cases:
        inputs = processor.apply_chat_template(
            chat(medium, question),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=own,
        )
        assert result.prompt_token_ids == inputs.pop("input_ids")[0].tolist()
        del inputs["attention_mask"]
        with torch.no_grad():
            output = model(
                torch.tensor([result.prompt_token_ids + result.token_ids[:-1]]), **inputs, output_hidden_states=True
            )
        assert_rows_match(result.hidden[15], output.hidden_states[15][0])
        assert_rows_match(result.hidden["final"], output.hidden_states[-1][0])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The published tokenizer and template. A tile is 32 pixels wide, and takes 16 positions."""
    source, folder = Checkpoint.open(SMOLVLM).folder, tmp_path_factory.mktemp("smolvlm")
    config = AutoConfig.from_pretrained(source)
    small = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config.text_config.update(small | {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 512})
    config.vision_config.update(small | {"image_size": 32, "patch_size": 4})
    config.scale_factor = 2
    torch.manual_seed(0)
    model = Idefics3ForConditionalGeneration(config).float().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.2)
    model.save_pretrained(folder)
    processor = AutoProcessor.from_pretrained(source, image_seq_len=16)
    processor.image_processor.size = {"longest_edge": 96}
    processor.image_processor.max_image_size = {"longest_edge": 32}
    processor.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder, device="cpu", max_num_batched_tokens=24, static_decode=True, overlap=True) as engine:
        yield engine


def ask(engine, messages, **options):
    return engine.generate(messages, **{"max_tokens": 3, "capture": Capture("all"), **options})


def test_cached_and_new_images_with_the_same_text_each_match_their_cold_run(engine, reference):
    prompts = [chat("Look: ", part("image", picture(seed)), "What is it?") for seed in (0, 1, 0, 2, 1)]
    first = ask(engine, prompts[0])
    cached = engine.stats().cached_tokens
    results = list(engine.map(prompts, max_tokens=3, capture=Capture("all")))
    assert engine.stats().cached_tokens - cached >= 3 * 112
    for result, messages in zip([first, *results], [prompts[0], *prompts], strict=True):
        reference.check(result, messages)
    assert not np.allclose(results[0].hidden[1][-1], results[1].hidden[1][-1], atol=1e-3)


def test_steps_go_on_while_an_image_is_encoded(folder, reference, monkeypatch):
    began, may_end, encode = threading.Event(), threading.Event(), ModelEncoder.encode
    messages = chat(part("image", picture(9)), "Well?")
    with serve_in_thread(model=str(folder), device="cpu") as client, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(ModelEncoder, "encode", lambda *args: began.set() or (may_end.wait(30) and encode(*args)))
        slow = pool.submit(ask, client, messages)
        assert began.wait(30)
        assert len(client.generate("Hello", max_tokens=5, ignore_eos=True).token_ids) == 5 and not slow.done()
        may_end.set()
        reference.check(slow.result(), messages)


def test_questions_at_once_about_one_image_encode_it_once(folder, monkeypatch):
    pieces, encode = [], ModelEncoder.encode
    with serve_in_thread(model=str(folder), device="cpu") as client:
        monkeypatch.setattr(ModelEncoder, "encode", lambda *args: pieces.append(args[1]) or encode(*args))
        list(client.map([chat(part("image", picture(8)), f"Question {number}?") for number in range(8)], max_tokens=2))
    assert len(pieces) == 1


def test_an_encoder_pauses_between_tiles(folder):
    options = {"dummy": False, "trust_remote_code": False, "max_model_len": 512}
    model, pauses = load_model(Checkpoint.open(folder), kernels_for(torch.device("cpu"), torch.float32), **options), []
    (piece,) = model.processor.prepare_decoded("image", picture(0), {}).pieces
    model.media_encoder.encode(piece, lambda: pauses.append(None))
    assert len(pauses) == len(piece.grids) == 7


def test_same_file_with_other_options_is_decoded_again(engine, reference):
    messages = chat(part("image", picture(3, 40, 70)), "Well?")
    for ours, theirs in [
        ({}, {}),
        ({"split": False}, {"do_image_splitting": False}),
        ({"longest_edge": 80}, {"size": {"longest_edge": 80}}),
        ({"longest_edge": 20}, {"size": {"longest_edge": 20}}),
    ]:
        reference.check(ask(engine, messages, media_options=ours), messages, **theirs)


def test_media_positions_are_the_rows_of_the_images(engine):
    url = "data:image/png;base64," + base64.b64encode(image_file(picture(4))).decode()
    whole = ask(engine, chat("a", part("image", picture(4)), "b"))
    media = ask(engine, chat("a", part("image_url", {"url": url}), "b"), capture=Capture([1], "media"))
    positions = np.flatnonzero(np.array(whole.prompt_token_ids) == IMAGE_TOKEN_ID)
    assert media.positions.tolist() == positions.tolist() != []
    assert_rows_match(media.hidden[1], whole.hidden[1][positions])


def test_http_takes_a_data_url_and_never_a_path(engine, tmp_path):
    (path := tmp_path / "private.png").write_bytes(image_file(picture(7)))
    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    options = {"max_tokens": 3, "temperature": 0}
    expected = engine.generate(chat(part("image", path), "Hm?"), media_options={"split": False}, **options)
    options |= {"model": engine.info().model, "extra_body": {"media_options": {"split": False}}}
    with Gateway(ServerConfig(port=0)) as gateway:
        gateway.connect(engine.address, engine.info())
        with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
            reply = client.chat.completions.create(messages=chat(part("image_url", {"url": url}), "Hm?"), **options)
            for kind, cause in ("image_url", "reads no local file"), ("image", "part of type 'image'"):
                with pytest.raises(openai.BadRequestError, match=cause):
                    client.chat.completions.create(messages=chat(part(kind, str(path))), **options)
    assert reply.choices[0].message.content == expected.text
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)


def test_video_is_read_as_its_frames(engine, reference):
    file = video_file([picture(seed) for seed in range(12)], 2)
    frames = [part("image", frame) for frame in decode_video(file, 1, 3, ServerConfig())]
    assert len(frames) == 3
    result = ask(engine, chat(part("video", file), "What happens?"), media_options={"max_frames": 3})
    reference.check(result, chat(*frames, "What happens?"), do_image_splitting=False)


def test_text_alone_is_served_and_truncation_moves_the_media(engine, reference):
    reference.check(ask(engine, chat("Hello ", "there")), chat("Hello ", "there"))
    messages = chat("some words to drop ", part("image", picture(5)))
    whole = ask(engine, messages, max_tokens=0)
    cut = ask(engine, messages, max_tokens=0, truncate_prompt_tokens=len(whole.prompt_token_ids) - 4)
    assert_rows_match(cut.hidden[0], whole.hidden[0][4:])


IMAGE = part("image", picture(6))


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        (chat(part("audio", audio_file(tone(440, 0.1, 8000), 8000))), {}, "audio input.*only text and image and video"),
        (chat(part("image", image_file(picture(0))[:-200])), {}, "truncated"),
        (chat(IMAGE, "an <image> tag"), {}, "<image> stands for media"),
        (chat(IMAGE), {"media_options": {"zoom": 2}}, "zoom.*takes split, longest_edge"),
        (chat(IMAGE), {"media_options": {"longest_edge": 999}}, "at most 192"),
        (chat(IMAGE), {"truncate_prompt_tokens": 20}, "the media begins at"),
        (chat(*[IMAGE] * 8), {}, "maximum context length is 512"),
    ],
)
def test_bad_media_is_refused_by_name(engine, messages, options, cause):
    with pytest.raises(RequestError, match=cause):
        engine.generate(messages, max_tokens=1, **options)


def test_text_model_refuses_media_by_name():
    with Engine(backend="fake") as engine:
        with pytest.raises(RequestError, match=r"image input .* fake backend reads only text"):
            engine.generate(chat(IMAGE))
        with pytest.raises(RequestError, match="media_options doesn't apply"):
            engine.generate(chat("a"), media_options={"fps": 1})
