"""On a CPU, a seeded request has the same tokens, logprobs and rows, however it comes to be run."""

import pytest

from tests.model_types import WIDE_STATES, save_tiny_type
from tests.same_bits import ASKED, runs_of, ways_that_differ
from tests.tiny_models import assert_rows_match, save_tiny_model
from tests.weights.test_adapters import save_adapter

WIDE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2}  # so that two threads share the work
SETUPS = {
    "tuned": ("llama", {}),
    "batched": ("llama", {"implementation": "batched"}),
    "batched, adapter": ("gpt2", {"lora": True}),
    "int4, int8 activations, adapter": ("llama", {"quantize": "int4", "int8_activations": True, "lora": True}),
    "bfloat16, float16 pages": ("llama", {"dtype": "bfloat16", "kv_cache_dtype": "float16"}),
    "int8 experts": ("qwen3_moe", {"quantize": "int8"}),
    "delta rule": ("qwen3_5_text", {}),
    "state space": ("mamba2", {}),
    "sinks": ("gpt_oss", {}),
    "latent attention": ("deepseek_v3", {}),
}


@pytest.mark.parametrize(
    "name", [each if each in ("tuned", "batched") else pytest.param(each, marks=pytest.mark.slow) for each in SETUPS]
)
def test_a_request_has_the_same_bits_however_it_is_run(tmp_path, name):
    model_type, settings = SETUPS[name]
    if model_type == "llama":
        folder = save_tiny_model(model_type, tmp_path / "model", **WIDE)
    else:
        folder = save_tiny_type(model_type, tmp_path / "model", **WIDE_STATES.get(model_type, {}))
    options = {}
    if settings.get("lora"):
        adapter = save_adapter(folder, tmp_path / "adapter", r=4, target_modules="all-linear")
        settings, options = settings | {"lora": {"policy": str(adapter)}}, {"lora": "policy"}
    assert ways_that_differ(folder, settings, options) == []


def test_a_plain_model_is_an_exception_only_in_its_last_bits(tiny_llama):
    (_, alone), *others = runs_of(tiny_llama, {"implementation": "plain"}, ASKED)
    for _, results in others:
        for result, expected in zip(results, alone, strict=True):
            assert result.token_ids == expected.token_ids
            assert_rows_match(result.hidden["final"], expected.hidden["final"])
