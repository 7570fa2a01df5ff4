"""Models outside the Llama line, at about 500M random weights, against llama.cpp or transformers' `generate`; and
SmolLM2 on transformers' modules, against our own decoder."""

import argparse
from typing import Any

from benchmarks.compare import PRECISIONS, SYSTEMS, omni_serve, report, time_in_turn
from benchmarks.gguf_files import random_model
from omni.cli.bench import NAMES
from omni.config import DEFAULT_MODEL

COMMON = {"vocab_size": 49152, "tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {  # the blocks of Qwen3.5-0.8B
        **{"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    },
    "qwen3_moe": {
        **{"hidden_size": 768, "num_hidden_layers": 16, "num_attention_heads": 12, "num_key_value_heads": 4},
        **{"head_dim": 64, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384},
    },
    "mamba2": {"hidden_size": 1536, "num_hidden_layers": 30, "num_heads": 48, "n_groups": 1, "pad_token_id": 0},
}


def systems_for(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    settings, kind = PRECISIONS[arguments.precision]
    forced = settings | {"implementation": arguments.implementation}
    if name == "smollm2":
        return {"omni-serve": omni_serve(DEFAULT_MODEL, forced), "tuned": omni_serve(DEFAULT_MODEL, settings)}
    model = random_model(name, name, **COMMON | SHAPES[name])
    return {"omni-serve": omni_serve(model, forced), arguments.peer: SYSTEMS[arguments.peer](model, settings, kind)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=[*SHAPES, "smollm2"], default=["qwen3_5_text", "qwen3_moe", "smollm2"]
    )
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=["single", "uniform"])
    parser.add_argument("--implementation", choices=["batched", "plain"], default="batched")
    parser.add_argument("--peer", choices=["llama.cpp", "transformers+states"], default="llama.cpp")
    parser.add_argument("--precision", choices=PRECISIONS, default="8-bit")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.models:
        print(f"\n{name}", flush=True)
        report(time_in_turn(systems_for(name, arguments), arguments.workloads, arguments.rounds))


if __name__ == "__main__":
    main()
