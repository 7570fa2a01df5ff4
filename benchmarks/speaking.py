"""Eight texts through each model that speaks, at about 100M random weights, against transformers' batched `generate`.

Both sides sample by the checkpoint's settings in float32, and go from text to sound, through the codec.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from omni import Engine
from tests.speech import checkpoints
from tests.speech.reference import REFERENCES

TEXTS = [f"{who} walked along the river till dusk." for who in ("Ann", "Bob", "Cat", "Dan", "Eve", "Fay", "Gus", "Hal")]


def blocks(width: int, inner: int, count: int, kv_heads: int) -> dict[str, int]:
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": kv_heads, "head_dim": 64}
    return {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": count, **heads}


# Pocket TTS has its published shape. Each other model, and its codec, is a third or a quarter as wide as published.
_MIMI = blocks(192, 768, 8, 3) | {"num_filters": 24, "upsample_groups": 192}
SHAPES: dict[str, dict[str, Any]] = {
    "csm": {"shape": blocks(640, 2048, 16, 2), "depth": blocks(320, 2560, 4, 1), "codec": _MIMI, "num_codebooks": 32},
    "dia": {
        "shape": blocks(512, 2048, 18, 2),
        "encoder": blocks(256, 1024, 12, 4),
        "codec_width": 384,
        "delays": (0, *range(8, 16)),
    },
    "higgs": {"shape": blocks(512, 1024, 28, 2), "codec_width": 256, "num_codebooks": 8},
    "pocket_tts": {"shape": blocks(1024, 4096, 6, 16), "flow": (512, 6), "codec": {}},
}
FRAMES = {"csm": 38, "dia": 274, "higgs": 83, "pocket_tts": 38}  # 3 s of sound, with the codebooks' delays
_HEADS = {"csm": ("lm_head", 0), "dia": ("logits_dense", 64), "higgs": ("audio_lm_head", 65)}  # and the row that ends


def save_endless(family: str, folder: Path) -> None:
    """So that both sides make as much sound."""
    checkpoints.SAVERS[family](folder, **SHAPES[family])
    if family == "pocket_tts":
        checkpoints.change_settings(folder, eos_threshold=1e9)
        return
    tensors, (head, row) = load_file(folder / "model.safetensors"), _HEADS[family]
    tensors[f"{head}.weight"][row] = 0
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    checkpoints.change_settings(folder, top_k=10, ras_win_len=None)


def compare(family: str, folder: Path, rounds: int) -> None:
    reference, first_audio = REFERENCES[family](folder), []
    with Engine(str(folder), device="cpu", dtype="float32", kv_cache_tokens=4096) as engine:

        def listen(text: str) -> int:
            start, sizes = time.perf_counter(), []
            for chunk in engine.stream(text, max_tokens=FRAMES[family]):
                if "audio" in chunk.data:
                    first_audio.extend([] if sizes else [time.perf_counter() - start])
                    sizes.append(len(chunk.data["audio"]))
            return sum(sizes)

        def ours(texts: list[str]) -> int:
            with ThreadPoolExecutor(len(TEXTS)) as threads:
                return sum(threads.map(listen, texts))

        def theirs(texts: list[str]) -> int:
            return sum(len(each.audio) for each in reference.speak(texts, FRAMES[family], do_sample=True))

        sides: list[Callable[[list[str]], int]] = [ours, theirs]
        seconds, sounds = [list[float]() for _ in sides], [0.0 for _ in sides]
        for number in range(1 + rounds):
            texts = [f"{number} {text}" for text in TEXTS]  # so that no cache has seen them
            for index, side in enumerate(sides):
                start = time.perf_counter()
                sounds[index] = side(texts) / reference.sample_rate
                seconds[index].append(time.perf_counter() - start)
    own, other = (statistics.median(each[1:]) for each in seconds)
    size = sum(each.numel() for each in {*reference.model.parameters(), *reference.codec.parameters()}) / 1e6
    print(
        f"{family}, {size:.0f}M: ours {own:.2f} s for {sounds[0]:.1f} s of sound, "
        f"the first after {statistics.median(first_audio[len(TEXTS) :]):.2f} s; "
        f"transformers {other:.2f} s for {sounds[1]:.1f} s; {other / own:.2f}x",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "`max_length` is ignored")
    torch.manual_seed(0)
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            save_endless(family, Path(folder))
            compare(family, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
