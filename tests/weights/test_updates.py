"""`update_weights`: new requests get the new model, running ones keep theirs, and a bad update changes nothing."""

from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoModelForMaskedLM

from omni import Capture, RequestError
from omni.checkpoint import Checkpoint
from omni.client.chunks import join_chunks
from omni.client.weights import update_messages
from omni.kernels.quantized import quantize, widened
from omni.models.multimodal.processor import load_processor
from tests.media_types import assert_like_reference, forward, sample, save_tiny_media_type
from tests.model_types import assert_like_transformers, load_reference, save_tiny_type
from tests.servers import serve_in_thread
from tests.tiny_models import assert_rows_match

PROMPT = list(range(40, 80))
ASKED = {"max_tokens": 6, "ignore_eos": True, "capture": Capture([0, 1, "final"])}
SMALL = {"device": "cpu", "allow_load": True, "max_message_mb": 0.03, "stream_window_mb": 0.05}
INT8 = {"quantize": "int8", "int8_activations": True}
UP = "model.layers.1.mlp.up_proj.weight"


@torch.no_grad()
def trained(model, only=""):
    for name, weight in model.named_parameters():
        if only in name:
            weight += 0.3 * weight.std().nan_to_num(1) * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("qwen2", {"static_decode": True, "overlap": True}),
        ("gpt2", {"implementation": "plain"}),
        ("gemma2", {}),
        ("qwen3_5_moe_text", {}),
    ],
)
def test_each_update_gives_the_trainers_states_and_no_cache_outlives_it(model_type, settings, tmp_path):
    folder = save_tiny_type(model_type, tmp_path / "base")
    model = load_reference(folder)
    with serve_in_thread(model=str(folder), **SMALL | settings) as client:
        assert client.generate(PROMPT, **ASKED).weights_version == 0
        assert client.update_weights(trained(model).state_dict()) == 1
        assert_like_transformers(client.generate(PROMPT, **ASKED), model)
        part = "attn.bias" if model_type == "gpt2" else "k_proj"  # which shares a product with what is left out
        client.update_weights((name, each) for name, each in trained(model, part).named_parameters() if part in name)
        assert_like_transformers(client.generate(PROMPT, **ASKED), model)
        trained(model).save_pretrained(tmp_path / "next")
        client.update_weights(tmp_path / "next")
        assert_like_transformers(result := client.generate(PROMPT, **ASKED), model)
        assert result.weights_version == 3


def test_running_requests_keep_their_versions_and_too_many_are_refused(tiny_llama):
    long, models = ASKED | {"max_tokens": 200}, [trained(load_reference(tiny_llama), "layers.") for _ in range(4)]
    with serve_in_thread(model=str(tiny_llama), **SMALL, kv_cache_tokens=640) as client:
        streams = []
        for model in models:  # each stream stalls on its window, unread
            streams.append(stream := client.stream(PROMPT, **long))
            stream.first = next(stream)
            client.update_weights(model.state_dict())
        with pytest.raises(RequestError, match="still runs on version 0") as refusal:
            client.update_weights(models[0].state_dict())
        assert refusal.value.retryable
        assert_like_transformers(client.generate(PROMPT, **ASKED), models[-1])
        chunks = [[stream.first] for stream in streams]
        for turn in zip_longest(*streams):  # a chunk of each at a time, so that the versions take turns
            for own, chunk in zip(chunks, turn, strict=True):
                own += [chunk] * (chunk is not None)
        assert client.update_weights(models[0].state_dict()) == 5
    for version, (own, model) in enumerate(zip(chunks, [load_reference(tiny_llama), *models], strict=False)):
        assert_like_transformers(result := join_chunks(own), model)
        assert (result.weights_version, len(result.token_ids)) == (version, 200)


def test_a_malformed_or_cut_off_update_changes_nothing(tiny_llama):
    good = trained(load_reference(tiny_llama)).state_dict()
    with serve_in_thread(model=str(tiny_llama), **SMALL) as client:
        for bad, words in [
            ({UP: good[UP].T}, "has the shape"),
            ({UP: good[UP] * np.nan}, "NaN"),
            ({UP: good[UP].long()}, "dtype int64"),
            ({"model.nothing": np.ones(0)}, "no weight named 'model.nothing'"),
            ({"lm_head.weight": -good["lm_head.weight"]}, "is tied to"),
            ({"more": np.ones(99_999)}, "outgrows the model"),
        ]:
            with pytest.raises(RequestError, match=words):
                client.update_weights(good | bad)
        first, second, *_, last = update_messages(good, 20_000)
        client._call("updateweights", **first).result()
        with pytest.raises(RequestError, match="cut off"):
            client._call("updateweights", **last | {"index": 1}).result()
        with pytest.raises(RequestError, match="were dropped") as refusal:
            client._call("updateweights", **second).result()
        assert refusal.value.retryable
        assert_like_transformers(result := client.generate(PROMPT, **ASKED), load_reference(tiny_llama))
        assert result.weights_version == 0


def test_an_update_is_rounded_as_the_model_was(tiny_llama):
    model = trained(load_reference(tiny_llama))
    with serve_in_thread(model=str(tiny_llama), **SMALL, quantize="int8") as client:
        client.update_weights(model.state_dict())
        for weight in (each for each in model.parameters() if each.ndim == 2):
            weight.data = widened(quantize(weight.data, 8))
        assert_like_transformers(client.generate(PROMPT, **ASKED), model)


@pytest.mark.parametrize(
    ("model_type", "settings"), [("llama", INT8), ("mixtral", INT8), ("gpt2", {"dtype": "bfloat16"})]
)
def test_an_update_with_the_same_weights_changes_no_row(model_type, settings, tmp_path):
    """Integers must stay so: floats of the same values would take more memory, and their rows wouldn't be rounded."""
    weights = load_reference(folder := save_tiny_type(model_type, tmp_path)).state_dict()
    with serve_in_thread(model=str(folder), **SMALL | settings) as client:
        before = client.generate(PROMPT, **ASKED).hidden["final"]
        for update in weights, {name: each for name, each in weights.items() if "k_proj" in name or "c_fc.w" in name}:
            client.update_weights(update)
            np.testing.assert_array_equal(client.generate(PROMPT, **ASKED).hidden["final"], before)


def test_a_tied_head_that_the_checkpoint_stores_too_follows_the_embeddings(tiny_llama, tmp_path):
    (model := load_reference(tiny_llama)).config.save_pretrained(tmp_path)
    save_file({name: each.clone() for name, each in model.state_dict().items()}, tmp_path / "model.safetensors")
    with serve_in_thread(model=str(tmp_path), **SMALL) as client:
        client.update_weights(trained(model).named_parameters())  # which lists a tied weight once
        assert_like_transformers(client.generate(PROMPT, **ASKED | {"max_tokens": 30}), model)


@pytest.mark.parametrize(
    ("model_type", "kind"), [("bert", AutoModel), ("bert", AutoModelForMaskedLM), ("roberta", AutoModelForMaskedLM)]
)
def test_an_encoder_takes_a_whole_state_dict_with_the_heads_that_it_never_runs(model_type, kind, tmp_path):
    shape = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = kind.from_config(AutoConfig.for_model(model_type, **shape, intermediate_size=32)).eval()
    model.config.save_pretrained(tmp_path)
    old_names = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    stored = {name: each.clone() for name, each in model.state_dict().items()}
    for new, old in old_names.items() if model_type == "bert" else ():
        stored = {name.replace(new, old): each for name, each in stored.items()}
    save_file(stored, tmp_path / "model.safetensors")
    with serve_in_thread(model=str(tmp_path), **SMALL) as client:
        client.update_weights(trained(model).state_dict())
        rows = client.generate(PROMPT, max_tokens=0, capture=Capture("final")).hidden["final"]
    assert_rows_match(rows, model.base_model(torch.tensor([PROMPT])).last_hidden_state[0].detach())


def test_updates_from_one_clients_threads_take_turns(tiny_llama):
    models = [trained(load_reference(tiny_llama)) for _ in range(4)]
    with serve_in_thread(model=str(tiny_llama), **SMALL) as client, ThreadPoolExecutor(4) as pool:
        versions = list(pool.map(client.update_weights, [model.state_dict() for model in models]))
        assert sorted(versions) == [1, 2, 3, 4]
        assert_like_transformers(client.generate(PROMPT, **ASKED), models[versions.index(4)])


@pytest.mark.parametrize("model_type", ["mllama", "gemma4"])
def test_a_multimodal_model_takes_a_whole_state_dict_with_unchanged_encoders(model_type, tmp_path):
    folder = save_tiny_media_type(model_type, tmp_path)
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    processor, (sent, decoded) = load_processor(Checkpoint.open(folder)), sample("image", 0, 1)
    with serve_in_thread(model=str(folder), device="cpu", allow_load=True) as client:
        client.generate(sent, **ASKED)  # so that its picture is cached
        client.update_weights(trained(model, "embed_tokens").state_dict())
        result = client.generate(sent, **ASKED | {"max_tokens": 1})
        name, last = next(each for each in reversed(model.state_dict().items()) if "vision" in each[0])
        with pytest.raises(RequestError, match="can't be changed while serving"):
            client.update_weights({name: torch.randn_like(last)})
    assert_like_reference(result, *forward(model, processor, decoded, []))


def test_updates_need_allow_load(tiny):
    with pytest.raises(RequestError, match="--allow-load"):
        tiny.update_weights({UP: np.zeros((96, 64))})
