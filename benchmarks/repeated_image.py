"""Time to first token: a first question about an image, against a second question about the same image."""

import argparse
import statistics
import time
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image

from omni import Engine

FIRST, SECOND = "What is in this picture?", "Which colour covers most of it?"


def new_photo(seed: int) -> bytes:
    coarse = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)
    file = BytesIO()
    Image.fromarray(coarse).resize((1024, 768)).save(file, "JPEG")
    return file.getvalue()


def first_token_seconds(engine: Engine, photo: bytes, question: str, media_options: dict[str, Any]) -> float:
    content = [{"type": "image", "image": photo}, {"type": "text", "text": question}]
    start = time.perf_counter()
    engine.generate([{"role": "user", "content": content}], max_tokens=1, media_options=media_options)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--longest-edge", type=int, default=1024, help="512: 1 tile; 1024: 5; 2048, as the model is set: 13"
    )
    arguments = parser.parse_args()
    options = {"longest_edge": arguments.longest_edge}
    with Engine(arguments.model) as engine:
        first_token_seconds(engine, new_photo(0), FIRST, {"longest_edge": 512})
        photos = [new_photo(seed + 1) for seed in range(arguments.rounds)]
        times = [[first_token_seconds(engine, photo, each, options) for each in (FIRST, SECOND)] for photo in photos]
    first, second = map(statistics.median, zip(*times, strict=True))
    print(f"first question {first * 1000:.0f} ms, second {second * 1000:.0f} ms")
    print(f"the second is {first / second:.1f}x sooner (target: at least 10x)")


if __name__ == "__main__":
    main()
