"""Adapters that change more than a block's linear layers, or that name them otherwise, against PEFT itself."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, BertConfig, BertModel

from omni import Capture, Lora
from omni.kernels.quantized import quantize, widened
from tests.gradients.support import asking, assert_like_autograd, expected_for
from tests.media_types import save_tiny_media_type
from tests.model_types import CRAMPED, assert_like_transformers, load_reference, save_tiny_type
from tests.servers import serve_in_thread
from tests.tiny_models import assert_rows_match, byte_tokenizer

PROMPT = list(range(40, 80))
ASKED = {"max_tokens": 6, "ignore_eos": True, "prompt_logprobs": 0, "capture": Capture([0, 1, "final"])}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@torch.no_grad()
def train(model, folder, *, moves_base=False, **settings):
    """All that PEFT would train is moved. With `moves_base`, so are the base's embeddings, which it then saves."""
    torch.manual_seed(len(str(settings)))
    model = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, **settings))
    for name, weight in model.named_parameters():
        if weight.requires_grad or (moves_base and "embed_tokens" in name):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=moves_base or "auto")
    return folder


def adapted(model, folder):
    return PeftModel.from_pretrained(model, folder).eval() if folder else model


@torch.no_grad()
def assert_like_peft(result, model):
    assert_like_transformers(result, model)
    logprobs = model(torch.tensor([PROMPT])).logits[0].log_softmax(1)
    actual = [entry[token] for entry, token in zip(result.prompt_logprobs[1:], PROMPT[1:], strict=True)]
    np.testing.assert_allclose(actual, logprobs[range(len(PROMPT) - 1), PROMPT[1:]], atol=1e-3)


def kinds_for(table, norms, linear, other):
    return {
        "head": {"target_modules": ["lm_head"]},
        "table": {"target_modules": [table, linear]},
        "saved_head": {"target_modules": [linear], "modules_to_save": ["lm_head"]},
        "saved_table": {"target_modules": ["lm_head"], "modules_to_save": [table]},
        "saved_inside": {"target_modules": [linear], "modules_to_save": [*norms, other]},
        "biases": {"target_modules": [linear], "bias": "all"},
    }


_LLAMA = kinds_for("embed_tokens", ["norm", "input_layernorm", "post_attention_layernorm"], "up_proj", "gate_proj")
_HEAD_NORMS = kinds_for("embed_tokens", ["norm", "q_norm", "k_norm", "input_layernorm"], "q_proj", "v_proj")
_TIES = {
    "tied_factors": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tied_copies": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "moved_base": {"target_modules": ["embed_tokens"], "moves_base": True},
    "moved_base_and_copy": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "moves_base": True},
}


@pytest.mark.parametrize(
    ("model_type", "is_tied", "kinds", "settings"),
    [
        ("qwen3", True, _HEAD_NORMS | _TIES, {"overlap": True, "static_decode": True}),
        ("qwen2", False, _LLAMA, {}),
        ("gemma3_text", True, _HEAD_NORMS | _TIES, {}),  # scaled embeddings, and norms that take their heads first
        ("gpt2", True, kinds_for("wte", ["ln_1", "ln_f"], "c_attn", "c_fc"), {"implementation": "plain"}),
        pytest.param("qwen3_5_text", False, _HEAD_NORMS, {}, marks=pytest.mark.slow),
    ],
)
def test_adapters_of_the_ends_and_saved_modules_equal_peft_in_one_batch(model_type, is_tied, kinds, settings, tmp_path):
    base = save_tiny_type(model_type, tmp_path / "base", tie_word_embeddings=is_tied)
    folders = {name: train(load_reference(base), tmp_path / name, **kind) for name, kind in kinds.items()}
    requests = [{"prompt": PROMPT, "lora": name} for name in (None, *folders)]
    loras = {name: str(each) for name, each in folders.items()}
    with serve_in_thread(model=str(base), lora=loras, **CRAMPED | {"kv_cache_tokens": 640} | settings) as client:
        results = list(client.map(requests, **ASKED))
        last = client.info().num_layers
        gradients = list(client.map(requests, max_tokens=0, **asking([0, "attn_in.1"])))
        lenses = list(client.map(requests, max_tokens=1, capture=Capture([last], lens=1)))
    for request, result, lens, gradient in zip(requests, results, lenses, gradients, strict=True):
        model = adapted(load_reference(base), folders.get(request["lora"]))
        assert_like_peft(result, model)
        likeliest = model(torch.tensor([PROMPT])).logits[0].softmax(1).max(dim=1)
        assert lens.hidden[last][:, 0].tolist() == likeliest.indices.tolist()
        np.testing.assert_allclose(lens.hidden[last][:, 1], likeliest.values.detach(), rtol=1e-3)
        assert_like_autograd(gradient, expected_for(model.get_base_model() if request["lora"] else model, gradient))


@pytest.mark.parametrize("implementation", ["tuned", "batched"])
def test_saved_modules_are_not_rounded_with_the_base(implementation, tmp_path):
    base = save_tiny_type("llama", tmp_path / "base", tie_word_embeddings=True)
    folders = {name: str(train(load_reference(base), tmp_path / name, **kind)) for name, kind in _LLAMA.items()}
    settings = {"device": "cpu", "quantize": "int8", "implementation": implementation}
    with serve_in_thread(model=str(base), lora=folders, **settings) as client:
        results = list(client.map([{"prompt": PROMPT, "lora": name} for name in folders], **ASKED))
    for folder, result in zip(folders.values(), results, strict=True):
        model = load_reference(base)
        for weight in (each for each in model.parameters() if each.ndim == 2):
            weight.data = widened(quantize(weight.data, 8))
        assert_like_peft(result, adapted(model, folder))


def test_a_saved_module_stays_while_its_neighbours_follow_an_update(tmp_path):
    """The value projection shares one product with the query's and the key's."""
    base = save_tiny_type("llama", tmp_path / "base")
    folder = train(load_reference(base), tmp_path / "a", target_modules=["q_proj"], modules_to_save=["v_proj", "norm"])
    with serve_in_thread(model=str(base), device="cpu", allow_load=True) as client:
        client.load("mine", Lora.from_peft(folder))
        assert_like_peft(client.generate(PROMPT, lora="mine", **ASKED), adapted(load_reference(base), folder))
        model = load_reference(base).requires_grad_(False)
        for weight in model.parameters():
            weight *= 1.2
        client.update_weights(model.state_dict())
        assert_like_peft(client.generate(PROMPT, **ASKED), model)
        assert_like_peft(client.generate(PROMPT, lora="mine", **ASKED), adapted(model, folder))


@pytest.mark.parametrize("has_processor", [True, False])
def test_an_adapter_of_qwen3_5_fits_whichever_class_trained_it(has_processor, tmp_path):
    """With its processor the checkpoint is served as the whole model, and without it as the language model."""
    base = save_tiny_media_type("qwen3_5", tmp_path / "base")
    for path in () if has_processor else base.glob("*processor_config.json"):
        path.unlink()
    classes = {"causal": AutoModelForCausalLM, "whole": AutoModelForImageTextToText}
    targets = ["q_proj", "in_proj_qkv", "up_proj", "embed_tokens", "lm_head"]
    folders = {
        name: str(train(kind.from_pretrained(base), tmp_path / name, target_modules=targets))
        for name, kind in classes.items()
    }
    with serve_in_thread(model=str(base), device="cpu", lora=folders, allow_load=True) as client:
        for name, kind in classes.items():
            model = adapted(kind.from_pretrained(base), folders[name])
            assert_like_peft(client.generate(PROMPT, lora=name, **ASKED), model)
        trainer = adapted(AutoModelForCausalLM.from_pretrained(base), folders["causal"]).merge_and_unload()
        client.update_weights(trainer.state_dict())
        assert_like_peft(client.generate(PROMPT, **ASKED), trainer)


def test_an_adapter_of_an_encoder_equals_peft(tmp_path):
    """The target "dense" takes in the pooler, which shapes no state."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    BertModel(BertConfig(vocab_size=259, **sizes)).save_pretrained(base := tmp_path / "base")
    byte_tokenizer().save_pretrained(base)
    settings = {"target_modules": ["dense", "word_embeddings"], "modules_to_save": ["LayerNorm", "key"]}
    folder = train(AutoModel.from_pretrained(base), tmp_path / "a", **settings)
    with serve_in_thread(model=str(base), device="cpu", lora={"mine": str(folder)}) as client:
        requests = [{"prompt": PROMPT, "lora": name} for name in (None, "mine")]
        results = list(client.map(requests, max_tokens=0, capture=Capture(["final"])))
    for result, own in zip(results, (None, folder), strict=True):
        expected = adapted(AutoModel.from_pretrained(base), own)(torch.tensor([PROMPT])).last_hidden_state[0]
        assert_rows_match(result.hidden["final"], expected.detach())
