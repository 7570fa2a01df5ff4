"""Other models at 8 bits: a larger Llama and two other families, at random weights, and SmolLM2 as `"batched"`."""

from collections.abc import Iterator
from typing import Any

from benchmarks.peers.gguf_files import random_model
from benchmarks.peers.race import OURS, lead, omni_serve, race, with_peers
from benchmarks.reporting import Table, spread
from benchmarks.servers import Bench
from omni.config import DEFAULT_MODEL

WORKLOADS = "single", "uniform"
COMMON = {"vocab_size": 49152, "tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2}
SHAPES: dict[str, dict[str, Any]] = {
    "llama": {  # the blocks of Llama 3.2 1B
        **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
        **{"num_attention_heads": 32, "num_key_value_heads": 8},
    },
    "qwen3_5_text": {  # the blocks of Qwen3.5-0.8B
        **{"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    },
    "qwen3_moe": {
        **{"hidden_size": 768, "num_hidden_layers": 16, "num_attention_heads": 12, "num_key_value_heads": 4},
        **{"head_dim": 64, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384},
    },
}


def against(model_type: str, *peers: str) -> dict[str, Any]:
    return with_peers(random_model(model_type, **COMMON | SHAPES[model_type]), 8, peers)


def measure(bench: Bench) -> Iterator[Table]:
    races = {
        "Llama, 1.07 billion": against("llama", "ik_llama.cpp", "OpenVINO"),
        "Qwen3.5, a hybrid": against("qwen3_5_text", "llama.cpp"),
        "Qwen3, a mixture of experts": against("qwen3_moe", "llama.cpp"),
        'SmolLM2 as `"batched"`': {
            OURS: omni_serve(DEFAULT_MODEL, 8, implementation="batched"),
            'its own `"tuned"`': omni_serve(DEFAULT_MODEL, 8),
        },
    }
    rows = []
    for label, starting in races.items():
        times = race(starting, WORKLOADS, bench.rounds).values()
        cells = [cell for own in times for cell in (spread(own[OURS], " s"), lead(own))]
        rows.append([label, " and ".join(list(starting)[1:]), *cells])
    header = [cell for name in WORKLOADS for cell in (f"`{name}`", "our speed over the fastest")]
    yield Table("families", ["model", "against", *header], rows)
