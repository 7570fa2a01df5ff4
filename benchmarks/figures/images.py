"""What a server saves by encoding an image once, for several questions."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from benchmarks.reporting import Table, spread
from benchmarks.servers import VISION_MODEL, Bench
from benchmarks.timing import in_turns, seconds
from omni import Engine
from omni.checkpoint import Checkpoint
from omni.models.multimodal.processor import load_processor

TOPICS = "colour", "shape", "mood", "light", "subject", "style", "background", "centre"
NEW_TOKENS = 16
ONE_TILE = {"split": False}


def new_photo() -> bytes:
    coarse = np.random.default_rng().integers(256, size=(24, 32, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((1024, 768)).save(file := BytesIO(), "JPEG")
    return file.getvalue()


def questions(photo: bytes) -> list[list[dict[str, Any]]]:
    image = {"type": "image", "image": photo}
    return [
        [{"role": "user", "content": [image, {"type": "text", "text": f"Describe its {each}."}]}] for each in TOPICS
    ]


def measure(bench: Bench) -> Iterator[Table]:
    processor = load_processor(Checkpoint.open(VISION_MODEL))
    model = AutoModelForImageTextToText.from_pretrained(VISION_MODEL, dtype=torch.float32)

    def by_transformers(photo: bytes) -> None:
        texts = processor.tokenizer.apply_chat_template(
            questions(photo), chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
        )
        options = {"do_image_splitting": False, "padding": True, "padding_side": "left", "return_tensors": "pt"}
        inputs = processor(text=texts, images=[[Image.open(BytesIO(photo))]] * len(texts), **options)
        model.generate(**inputs, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)

    def at_once() -> float:
        options = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "media_options": ONE_TILE}
        return seconds(list, engine.map(questions(new_photo()), **options))

    def first_tokens() -> list[float]:
        chats = questions(new_photo())[:2]
        return [1000 * seconds(engine.generate, chat, max_tokens=1, media_options=ONE_TILE) for chat in chats]

    with Engine(VISION_MODEL, device="cpu") as engine:
        first_tokens()
        ways = {"one": first_tokens, "ours": at_once, "theirs": lambda: seconds(by_transformers, new_photo())}
        times = in_turns(ways, bench.rounds, warm_up=False)
    rows = [
        ["The first token of a first question", spread(times["one"][:, 0], " ms")],
        ["The first token of a second question", spread(times["one"][:, 1], " ms")],
        [f"Eight questions at once, with {NEW_TOKENS} new tokens each", spread(times["ours"], " s")],
        ["The same by transformers' batched `generate`", spread(times["theirs"], " s")],
    ]
    yield Table("images", ["about one new image", "time"], rows)
