"""Eight questions at once about one new image, against transformers' `generate` on them as one batch."""

import argparse
import statistics
import time
from io import BytesIO

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from benchmarks.repeated_image import new_photo
from omni import Engine
from omni.checkpoint import Checkpoint
from omni.models.multimodal.processor import load_processor

TOPICS = ("colour", "shape", "mood", "light", "subject", "style", "background", "centre")
NEW_TOKENS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    processor = load_processor(Checkpoint.open(arguments.model))
    model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.float32)
    times = []
    with Engine(arguments.model, device="cpu") as engine:
        for photo in map(new_photo, range(arguments.rounds)):
            parts = (
                [{"type": "image", "image": photo}, {"type": "text", "text": f"Describe its {each}."}]
                for each in TOPICS
            )
            chats = [[{"role": "user", "content": content}] for content in parts]
            start = time.perf_counter()
            list(engine.map(chats, max_tokens=NEW_TOKENS, ignore_eos=True, media_options={"split": False}))
            middle = time.perf_counter()
            texts = processor.tokenizer.apply_chat_template(
                chats, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
            )
            images = [[Image.open(BytesIO(photo))]] * len(chats)
            options = {"do_image_splitting": False, "padding": True, "padding_side": "left", "return_tensors": "pt"}
            inputs = processor(text=texts, images=images, **options)
            model.generate(**inputs, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)
            times.append((middle - start, time.perf_counter() - middle))
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(f"{ours:.2f} s against {theirs:.2f} s, {theirs / ours:.1f}x as fast")


if __name__ == "__main__":
    main()
