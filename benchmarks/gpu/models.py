"""The shapes that the GPU path is judged on. Their weights are drawn at random, so nothing is downloaded."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from omni import Capture, Client
from omni.models.weights import DummyWeights

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _shape(model_type: str, sizes: tuple[int, ...], **rest: Any) -> dict[str, Any]:
    common: dict[str, Any] = {"model_type": model_type, "dtype": "bfloat16", "max_position_embeddings": 4096}
    common["architectures"] = [f"{model_type.capitalize()}ForCausalLM"]  # the peers choose their code by it
    return common | dict(zip(_SIZES, sizes, strict=True)) | rest


SHAPES = {
    "qwen3-0.6b": _shape("qwen3", (1024, 3072, 28, 16, 8), head_dim=128, vocab_size=151_936, tie_word_embeddings=True),
    "llama-3.1-8b": _shape("llama", (4096, 14_336, 32, 32, 8), vocab_size=128_256, rope_theta=500_000.0),
    "tiny": _shape("llama", (64, 128, 4, 4, 2), vocab_size=512),  # for trying the scripts without a GPU
}
Shape = Literal[tuple(SHAPES)]


def save_config(name: str, folder: Path) -> Path:
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))
    return folder


def transformers_twin(folder: Path, device: str, dtype: torch.dtype) -> Any:
    """transformers' model, with the weights that `--load-format dummy` draws on this device."""
    with torch.device(device), no_init_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)
    model.tie_weights()
    DummyWeights(torch.device(device), torch.bfloat16).fill(model)
    return model.eval().requires_grad_(False)


def capture_rows(client: Client) -> list[tuple[list[int], dict[Any, np.ndarray]]]:
    """A mixed batch's token ids and rows, from prefill and from decode steps."""
    info, rng = client.info(), np.random.default_rng(0)
    prompts = [rng.integers(info.vocab_size, size=length).tolist() for length in (5, 70, 300)]
    capture = Capture([2, info.num_layers // 2, "final"])
    results = client.map(prompts, max_tokens=32, ignore_eos=True, capture=capture)
    return [(prompt + each.token_ids[:-1], each.hidden) for prompt, each in zip(prompts, results, strict=True)]


def error_ratio(
    folder: Path, device: str, dtype: torch.dtype, captured: list[tuple[list[int], dict[Any, np.ndarray]]]
) -> float:
    """Our mean distance from float32 rows over transformers' own in `dtype`, at the worst layer."""
    layers = list(captured[0][1])

    def rows_in(precision: torch.dtype) -> np.ndarray:
        model = transformers_twin(folder, device, precision).base_model
        states = [model(torch.tensor([ids], device=device), output_hidden_states=True) for ids, _ in captured]
        picked = [[each.hidden_states[-1 if layer == "final" else layer][0] for each in states] for layer in layers]
        return torch.stack([torch.cat(rows) for rows in picked]).float().cpu().numpy()

    exact = rows_in(torch.float32)

    def error(rows: np.ndarray) -> np.ndarray:
        return (np.linalg.norm(rows - exact, axis=2) / np.linalg.norm(exact, axis=2)).mean(axis=1)

    ours = np.stack([np.concatenate([hidden[layer] for _, hidden in captured]) for layer in layers])
    return float((error(ours) / error(rows_in(dtype))).max())
