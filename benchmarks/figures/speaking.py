"""Eight texts through each model that speaks, at about 100M random weights, against transformers' batched `generate`.

Both sides sample by the checkpoint's settings in float32, and go from text to sound, through the codec.
"""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks.reporting import Table, ratio, spread
from benchmarks.servers import Bench
from benchmarks.timing import in_turns, seconds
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
_WARM_UP_FRAMES = 24
NAMES = {"csm": "CSM", "dia": "Dia, with guidance", "higgs": "Higgs Audio v2", "pocket_tts": "Pocket TTS"}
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


def compare(family: str, folder: Path, rounds: int) -> list[str]:
    reference, numbers = REFERENCES[family](folder), count()

    def new_texts() -> list[str]:
        number = next(numbers)  # so that no cache has seen them
        return [f"{number} {text}" for text in TEXTS]

    def ours(num_frames: int) -> None:
        with ThreadPoolExecutor(len(TEXTS)) as threads:
            results = threads.map(partial(engine.generate, max_tokens=num_frames), new_texts())
            assert all(each.finish_reason == "length" for each in results)

    def theirs(num_frames: int) -> None:
        reference.speak(new_texts(), num_frames, do_sample=True)

    with Engine(str(folder), device="cpu", dtype="float32", kv_cache_tokens=4096) as engine:
        for side in ours, theirs:
            side(_WARM_UP_FRAMES)
        ways = {side: partial(seconds, side, FRAMES[family]) for side in (ours, theirs)}
        own, other = in_turns(ways, rounds, warm_up=False).values()
    return [spread(own, " s"), ratio(other, own)]


def measure(bench: Bench) -> Iterator[Table]:
    torch.manual_seed(0)
    rows = []
    for family, name in NAMES.items():
        with tempfile.TemporaryDirectory() as folder:
            save_endless(family, Path(folder))
            rows.append([name, *compare(family, Path(folder), bench.rounds)])
    yield Table("speaking", ["eight texts, of 3 s each", "ours", "our speed over transformers'"], rows)
