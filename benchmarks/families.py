"""Models outside the Llama line, at about 150M random weights, against transformers' `generate` returning states."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.ours import time_on
from benchmarks.peers import generate_timer
from omni import Capture, Engine
from omni.cli.bench import NAMES, Job, workload
from omni.models.weights import DummyWeights

COMMON = {"vocab_size": 49152, "tie_word_embeddings": True, "dtype": "bfloat16", "bos_token_id": 1, "eos_token_id": 2}
# Each has the proportions of the family's smallest published model.
SHAPES = {
    "qwen3_5_text": {
        **{"hidden_size": 768, "intermediate_size": 2688, "num_hidden_layers": 12},
        **{"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 256},
        **{"linear_num_key_heads": 8, "linear_num_value_heads": 8},
    },
    "qwen3_moe": {
        **{"hidden_size": 512, "num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 2},
        **{"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 192},
    },
    "mamba2": {"hidden_size": 768, "num_hidden_layers": 24, "num_heads": 24, "n_groups": 1, "pad_token_id": 0},
}
LAYERS = Capture([2, 6, 10])


def compare(label: str, rounds: int, ours: Callable[[], float], other: Callable[[], float]) -> None:
    times = [(ours(), other()) for _ in range(rounds)]
    first, second = map(statistics.median, zip(*times, strict=True))
    print(f"{label}: {first:.2f} s against {second:.2f} s, {second / first:.2f}x as fast", flush=True)


def against_transformers(model_type: str, arguments: argparse.Namespace) -> None:
    config = AutoConfig.for_model(model_type, **COMMON | SHAPES[model_type])
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        DummyWeights(model.device, torch.bfloat16).fill(model)
        # "plain" is compared with `generate` on one request at a time.
        peer = generate_timer(model, states=True, batch_size=1 if arguments.implementation == "plain" else 32)
        with Engine(folder, device="cpu", load_format="dummy", implementation=arguments.implementation) as engine:
            ours = partial(time_on, engine, capture=LAYERS)
            for timer in ours, peer:
                timer([Job([5] * 20, 3)] * 2)
            for name in arguments.workloads:
                label = f"{model_type} ({model.num_parameters() / 1e6:.0f}M, {engine.info().implementation}), {name}"
                compare(
                    label,
                    arguments.rounds,
                    *(lambda timer=each, name=name: timer(workload(name)) for each in (ours, peer)),
                )


def against_tuned(arguments: argparse.Namespace) -> None:
    with Engine(device="cpu", implementation=arguments.implementation) as forced, Engine(device="cpu") as tuned:
        for name in arguments.workloads:
            timers = (lambda engine=each, name=name: time_on(engine, workload(name)) for each in (forced, tuned))
            compare(f"SmolLM2, {arguments.implementation} against tuned, {name}", arguments.rounds, *timers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*SHAPES, "smollm2"], default=[*SHAPES, "smollm2"])
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=["uniform", "mixed", "prefix"])
    parser.add_argument("--implementation", choices=["batched", "plain"], default="batched")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.models:
        if name == "smollm2":
            against_tuned(arguments)
        else:
            against_transformers(name, arguments)


if __name__ == "__main__":
    main()
