"""LoRA adapters against PEFT itself."""

import json
import shutil

import numpy as np
import openai
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from omni import Capture, LaunchError, Lora, RequestError
from tests.model_types import CRAMPED, assert_like_transformers, load_reference, save_tiny_type
from tests.servers import launch, serve_in_thread
from tests.tiny_models import save_tiny_model

PROMPT = list(range(40, 80))
ASKED = {"max_tokens": 12, "ignore_eos": True, "capture": Capture([1, "final"])}


def save_adapter(base, folder, **settings):
    torch.manual_seed(len(str(settings)))
    get_peft_model(load_reference(base), LoraConfig(init_lora_weights=False, **settings)).save_pretrained(folder)
    return folder


def with_adapter(base, folder):
    return PeftModel.from_pretrained(load_reference(base), folder).eval() if folder else load_reference(base)


@pytest.fixture(scope="module")
def adapter(tiny_llama, tmp_path_factory):
    return save_adapter(tiny_llama, tmp_path_factory.mktemp("adapter"), r=4, target_modules="all-linear")


@pytest.fixture(scope="module")
def loading(tiny_llama):
    with serve_in_thread(model=str(tiny_llama), device="cpu", allow_load=True) as client:
        yield client


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"overlap": True, "static_decode": True}),
        ("llama", {"implementation": "plain"}),
        ("gpt2", {}),
        ("qwen3_5_text", {}),
    ],
)
def test_two_adapters_and_the_base_model_in_one_batch_equal_peft(model_type, settings, tmp_path):
    base = save_tiny_type(model_type, tmp_path / "base")
    some = ["c_attn"] if model_type == "gpt2" else ["v_proj", "up_proj"]
    folders = {
        "all": save_adapter(base, tmp_path / "a", r=4, lora_alpha=6, target_modules="all-linear", use_rslora=True),
        "some": save_adapter(
            base, tmp_path / "b", r=3, target_modules=some, alpha_pattern={some[0]: 2}, rank_pattern={some[0]: 5}
        ),
    }
    names = [None, "all", "some"] * 2  # the second three find the first's prefixes, and must take only their own
    with serve_in_thread(
        model=str(base), lora={name: str(each) for name, each in folders.items()}, **CRAMPED | settings
    ) as client:
        results = list(client.map([{"prompt": PROMPT, "lora": name} for name in names], **ASKED))
        assert client.stats().cached_tokens
    for name, result in zip(names, results, strict=True):
        assert_like_transformers(result, with_adapter(base, folders.get(name)))
    assert not np.allclose(results[0].hidden["final"][:9], results[2].hidden["final"][:9], atol=1e-2)


def test_a_client_loads_replaces_and_unloads_an_adapter(loading, adapter, tiny_llama):
    lora = Lora.from_peft(adapter)
    loading.load("mine", Lora(lora.down, {name: 0 * each for name, each in lora.up.items()}))
    assert_like_transformers(loading.generate(PROMPT, lora="mine", **ASKED), load_reference(tiny_llama))
    loading.load("mine", lora)
    assert_like_transformers(loading.generate(PROMPT, lora="mine", **ASKED), with_adapter(tiny_llama, adapter))
    assert loading.adapters() == ["mine"]
    loading.unload("mine")
    with pytest.raises(RequestError, match="no adapter named 'mine'"):
        loading.generate(PROMPT, lora="mine")


@pytest.mark.parametrize(
    ("module", "inputs", "outputs", "words"),
    [
        ("model.layers.9.mlp.up_proj", 64, 96, "which this model lacks"),
        ("model.layers.0.mlp.up_proj", 64, 95, "from 64 to 95 values"),
        ("lm_head", 64, 260, "from 64 to 260 values"),
        ("model.embed_tokens", 260, 64, "from 260 to 64 values"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(loading, module, inputs, outputs, words):
    with pytest.raises(RequestError, match=words):
        loading.load("bad", Lora({module: np.ones((2, inputs))}, {module: np.ones((outputs, 2))}))


def test_an_adapter_that_added_tokens_is_refused(loading):
    with pytest.raises(RequestError, match=r"lm_head.weight as \[260, 64\].*added tokens"):
        loading.load("bad", Lora({}, {}, {"lm_head.weight": np.ones((260, 64))}))


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}, {"trainable_token_indices": [5]}])
def test_variants_that_are_more_than_lora_are_refused(settings, tiny_llama, tmp_path):
    save_adapter(tiny_llama, tmp_path, target_modules=["q_proj"], **settings)
    with (
        pytest.raises(LaunchError, match=f"--lora: .*it has {min(settings)}"),
        serve_in_thread(model=str(tiny_llama), lora=[f"a={tmp_path}"]),
    ):
        pass


def with_fields(adapter, target, **fields):
    path = shutil.copytree(adapter, target, dirs_exist_ok=True) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return target


@pytest.mark.parametrize("start", ["astra", "pissa_niter_4", "OLoRA", "corda", "loftq", "lora_ga", "next_years"])
def test_a_start_that_is_not_known_to_keep_the_base_is_refused(start, adapter, tmp_path):
    with pytest.raises(ValueError, match=f"init_lora_weights is {start}"):
        Lora.from_peft(with_fields(adapter, tmp_path, init_lora_weights=start))


@pytest.mark.parametrize("start", [True, None, "gaussian", "eva", "orthogonal", "mica", "nora"])
def test_a_start_that_is_served_keeps_the_base_in_peft(start, adapter, tiny_llama, tmp_path):
    folder, ids = with_fields(adapter, tmp_path, init_lora_weights=start), torch.tensor([PROMPT])
    assert Lora.from_peft(folder).down.keys() == Lora.from_peft(adapter).down.keys()
    torch.testing.assert_close(*(with_adapter(tiny_llama, each)(ids).logits for each in (folder, adapter)))


def test_an_unknown_field_is_refused_only_when_it_is_on(adapter, tmp_path):
    assert Lora.from_peft(with_fields(adapter, tmp_path, use_next_years=False, next_years_config=None)).down
    for field, value in ("use_next_years", True), ("kasa_config", {"beta": 1e-4}), ("arrow_config", {"top_k": 3}):
        with pytest.raises(ValueError, match=f"it has {field}"):
            Lora.from_peft(with_fields(adapter, tmp_path, **{field: value}))


def test_a_trainers_notes_in_the_config_are_passed_over(adapter, tmp_path):
    folder = with_fields(adapter, tmp_path, unsloth_training_method="qlora", unsloth_load_in_4bit=True)
    np.testing.assert_equal(Lora.from_peft(folder).up, Lora.from_peft(adapter).up)


def test_a_tensor_of_a_variant_is_refused_whatever_the_config_says(tiny_llama, tmp_path):
    dora = save_adapter(tiny_llama, tmp_path / "a", target_modules=["q_proj"], use_dora=True)
    with pytest.raises(ValueError, match=r"holds .*lora_magnitude_vector"):
        Lora.from_peft(with_fields(dora, tmp_path / "b", use_dora=False))


def test_an_adapter_of_experts_is_refused(tmp_path):
    lora = Lora(*({"model.layers.0.mlp.gate": np.ones(shape)} for shape in ((2, 64), (4, 2))))
    with serve_in_thread(model=str(save_tiny_model("qwen3_moe", tmp_path)), allow_load=True) as client:  # noqa: SIM117
        with pytest.raises(RequestError, match="experts"):
            client.load("router", lora)


def test_http_takes_an_adapters_name_as_the_model(tiny_llama, adapter):
    with launch("--model", tiny_llama, "--served-model-name", "base", "--lora", f"tuned={adapter}") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
        assert [each.id for each in client.models.list()] == ["base", "tuned"]
        for name, folder in ("base", None), ("tuned", adapter):
            reply = client.completions.create(model=name, prompt=PROMPT, max_tokens=1, temperature=0, logprobs=0)
            expected = (
                with_adapter(tiny_llama, folder)(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).max().item()
            )
            assert (reply.model, reply.choices[0].logprobs.token_logprobs) == (
                name,
                [pytest.approx(expected, abs=1e-3)],
            )
        assert (
            len(
                {tuple(client.embeddings.create(model=name, input="a").data[0].embedding) for name in ("base", "tuned")}
            )
            == 2
        )
        with pytest.raises(openai.NotFoundError, match="tunde"):
            client.completions.create(model="tunde", prompt="a")
