"""The implementations against transformers' plain forward pass."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3Config

from omni.models.tuned.decoder import TunedDecoder
from omni.models.weights import DummyWeights
from tests.kernels.reference import ReferenceKernels
from tests.models.driver import assert_matches_reference, load, random_sequences, run
from tests.tiny_models import ARCHITECTURES, Reference, assert_rows_match, rope, save_tiny_model

SEQUENCES = random_sequences(50, 1, 33)
TUNED = {"llama", "mistral", "qwen2", "qwen3"}
ONE_OF_EACH = ["llama", "gemma3"]  # tuned and batched


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_layer_matches_transformers(tiny, architecture):
    decoder = load(tiny(architecture))
    assert isinstance(decoder, TunedDecoder) == (architecture in TUNED)
    assert (decoder.num_layers, decoder.hidden_size, decoder.vocab_size, decoder.max_positions) == (4, 64, 259, 2048)
    assert decoder.kv_bytes_per_token == 4 * 2 * 2 * (32 if architecture == "qwen3" else 16) * 4
    assert_matches_reference(decoder, Reference(tiny(architecture)), SEQUENCES)


@pytest.mark.parametrize(
    ("architecture", "overrides", "tuned"),
    [
        ("llama", {"attention_bias": True, "rope_parameters": rope("linear", factor=4.0)}, True),
        ("llama", {"rope_parameters": rope("dynamic", factor=4.0), "sliding_window": 4}, True),  # Llama has no window
        (
            "qwen3",
            {"attention_bias": True, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 3},
            True,
        ),
        ("llama", {"mlp_bias": True, "sliding_window": 4}, False),
        ("llama", {"hidden_act": "gelu"}, False),
        ("gemma2", {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 0.5}, False),
        ("granite", {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "logits_scaling": 2.0}, False),
        ("cohere", {"logit_scale": 0.5}, False),
        ("olmo2", {}, False),
        ("phi3", {"rope_parameters": rope(partial_rotary_factor=0.5)}, False),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, False),
        # Its window is stated only in the mask, and is too long for the start-up check to notice.
        ("phimoe", {"sliding_window": 30, "num_local_experts": 4}, False),
    ],
)
def test_variants_match_transformers(tmp_path, architecture, overrides, tuned):
    decoder = load(save_tiny_model(architecture, tmp_path, **overrides))
    assert isinstance(decoder, TunedDecoder) == tuned
    assert_matches_reference(decoder, Reference(tmp_path), SEQUENCES)


@pytest.mark.parametrize(
    ("architecture", "fault"),
    [
        ("llama", {"rope_parameters": rope()}),
        ("qwen2", {"rope_parameters": rope()}),
        ("qwen3", {"rope_parameters": rope(rope_theta=20_000.0)}),
        ("qwen3_moe", {"rope_parameters": rope(rope_theta=20_000.0)}),
        ("gemma3", {"rope_parameters": {"sliding_attention": rope(), "full_attention": rope()}}),
        ("phi3", {"rope_parameters": rope()}),
        ("mistral", {"sliding_window": 13}),
        ("qwen2", {"sliding_window": 10}),
        ("gemma3", {"sliding_window": 8}),
        ("phi3", {"sliding_window": 18}),
    ],
)
def test_tiny_models_expose_a_wrong_rope_or_a_window_off_by_one(tiny, altered, architecture, fault):
    right, wrong = (
        Reference(path).states(SEQUENCES[0]) for path in (tiny(architecture), altered(architecture, **fault))
    )
    with pytest.raises(AssertionError, match="off by up to"):
        assert_rows_match(wrong["final"], right["final"])


@pytest.mark.parametrize("architecture", ONE_OF_EACH)
def test_model_goes_on_from_edited_rows(tiny, architecture):
    generator = torch.Generator().manual_seed(0)
    edits = {layer: torch.randn(64, generator=generator) for layer in (0, 2, 4, 5)}
    reference = Reference(tiny(architecture))
    body = reference.model.model
    for layer, module in {0: body.layers[0], 2: body.layers[2], 4: body.norm}.items():
        module.register_forward_pre_hook(lambda _, args, layer=layer: (args[0] + edits[layer], *args[1:]))
    body.norm.register_forward_hook(lambda _module, _args, output: output + edits[5])

    [actual] = run(load(tiny(architecture)), SEQUENCES[:1], edits)
    expected = reference.states(SEQUENCES[0])
    for layer in (1, 3, "final"):
        assert_rows_match(actual[layer], expected[layer])
    assert_rows_match(actual[4], expected[4] + edits[4].numpy())
    assert_rows_match(actual["logprobs"], reference.logprobs(SEQUENCES[0]))


@pytest.mark.parametrize("architecture", ONE_OF_EACH)
def test_overwriting_the_inputs_leaves_the_embeddings_alone(tiny, architecture):
    decoder, token_ids = load(tiny(architecture)), torch.tensor([7], dtype=torch.int32)
    decoder.embed(token_ids).zero_()
    assert_rows_match(decoder.embed(token_ids), Reference(tiny(architecture)).states([7])[0])


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3"])
def test_sharded_bfloat16_checkpoint_is_widened_exactly(tiny, tmp_path, architecture):
    model = AutoModelForCausalLM.from_pretrained(tiny(architecture), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert_matches_reference(load(tmp_path), Reference(tmp_path), SEQUENCES)


def test_language_model_of_multimodal_gemma_is_served(tiny, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(text_config=AutoConfig.from_pretrained(tiny("gemma3")).to_dict(), vision_config=vision)
    model = AutoModelForCausalLM.from_config(config)
    model.model.language_model.load_state_dict(Reference(tiny("gemma3")).model.model.state_dict())
    model.save_pretrained(tmp_path)
    assert_matches_reference(load(tmp_path), Reference(tiny("gemma3")), SEQUENCES)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3"])
def test_bfloat16_rows_are_about_as_close_as_transformers_own(tiny, monkeypatch, architecture):
    monkeypatch.setattr("tests.models.driver.kernels_for", ReferenceKernels)
    reference, sequence = Reference(tiny(architecture)), SEQUENCES[0]
    exact = reference.states(sequence)["final"]
    narrow = AutoModelForCausalLM.from_pretrained(tiny(architecture), dtype=torch.bfloat16).model
    theirs = narrow(torch.tensor([sequence])).last_hidden_state[0].detach().float().numpy()
    [ours] = run(load(tiny(architecture), dtype=torch.bfloat16), [sequence])
    assert np.linalg.norm(ours["final"] - exact) < 2 * np.linalg.norm(theirs - exact)


def test_checkpoint_saved_without_its_head_loads(tiny, tmp_path):
    reference = Reference(tiny("llama"))
    reference.model.model.save_pretrained(tmp_path)
    assert_matches_reference(load(tmp_path), reference, SEQUENCES)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "qwen3_moe", "gemma3"])
def test_dummy_weights_need_only_the_config_and_can_be_given_to_transformers(tiny, altered, architecture):
    folder = altered(architecture, dtype="bfloat16")
    (folder / "model.safetensors").unlink()
    reference = Reference(tiny(architecture))
    DummyWeights(torch.device("cpu"), torch.bfloat16).fill(reference.model)
    assert_matches_reference(load(folder, dummy=True), reference, SEQUENCES[2:])


def test_dummy_weights_keep_rows_at_a_sane_scale_through_32_layers(altered):
    decoder = load(altered("llama", num_hidden_layers=32, dtype="bfloat16"), dummy=True)
    [states] = run(decoder, random_sequences(5))
    assert 1 < np.abs(states[32]).max() < 100


@pytest.mark.parametrize("architecture", ONE_OF_EACH)
def test_longest_sequence_matches_to_its_last_position(tiny, architecture):
    decoder = load(tiny(architecture), max_model_len=300)
    assert decoder.max_positions == 300
    assert_matches_reference(decoder, Reference(tiny(architecture)), random_sequences(300), chunk_sizes=[130])
