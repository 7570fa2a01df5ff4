"""vLLM's routes for rollouts, over plain HTTP. `test_trl.py` has the real clients."""

import asyncio
import base64
import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from omni import Capture, LaunchError
from omni.config import ServerConfig
from omni.http.gateway import Gateway
from omni.http.vllm.load_dir import read_folder
from tests.http.support import CHAT, array_in, gateway_for
from tests.model_types import load_reference, save_tiny_type
from tests.servers import serve_in_thread
from tests.weights.test_adapters import save_adapter, with_adapter

PROMPT = list(range(40, 80))
GENERATE = "/inference/v1/generate"
LOAD, UPDATE = "/v1/load_lora_adapter", "/update_weights_from_disk"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_type("qwen3_moe", tmp_path_factory.mktemp("model"), mlp_only_layers=[0])


@pytest.fixture(scope="module")
def load_dir(tmp_path_factory, model):
    root = tmp_path_factory.mktemp("load")
    save_adapter(model, root / "adapter", r=4, target_modules=["q_proj", "v_proj"])
    return root


@pytest.fixture(scope="module")
def engine(model):
    with serve_in_thread(model=str(model), device="cpu", allow_load=True, served_model_name="base") as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine, load_dir):
    with gateway_for(engine, allow_load=True, load_dir=str(load_dir)) as http:
        yield http


def routed_in(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


def test_generate_gives_each_choices_tokens_and_logprobs_whole_or_streamed(http, engine):
    sampling = {"n": 2, "seed": 5, "max_tokens": 6, "min_tokens": 6, "logprobs": 2, "temperature": 1.5}
    body = {"token_ids": PROMPT, "sampling_params": sampling | {"output_kind": 2}, "request_id": "a\nb"}
    reply, (*events, _) = http.post(GENERATE, **body), http.post(GENERATE, **body, stream=True)
    assert (reply["request_id"], reply["usage"]["completion_tokens"]) == ("a\nb", 12)
    for index, choice in enumerate(reply["choices"]):
        expected = engine.generate(PROMPT, seed=5 + index, max_tokens=6, min_tokens=6, logprobs=2, temperature=1.5)
        assert choice["token_ids"] == expected.token_ids
        assert choice["weight_versions"] == [{"version": expected.weights_id, "start": 0, "end": 6}]
        for item, token_id, entry in zip(
            choice["logprobs"]["content"], expected.token_ids, expected.logprobs, strict=True
        ):
            assert item["token_id"] == item["top_logprobs"][0]["token_id"] == token_id
            assert {each["token_id"]: each["logprob"] for each in item["top_logprobs"]} == entry
        own = [each for event in events for each in event["choices"] if each["index"] == index]
        assert [token_id for each in own for token_id in each["token_ids"]] == expected.token_ids


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"sampling_params": {"thinking_token_budget": 5}}, "'thinking_token_budget' is not supported"),
        ({"sampling_params": {"seed": 1}, "seed": 2}, "give it once"),
        ({"features": {"mm_hashes": {}}}, "'features' is not supported"),
        ({"output_mode": "derender"}, "output_mode"),
        ({"token_ids": []}, "token_ids"),
        ({"return_routed_experts": True, "capture": {"layers": 1, "positions": "prompt"}}, "capture the site"),
        ({"routed_experts_prompt_start": 3}, "needs return_routed_experts"),
    ],
)
def test_generate_refuses_by_name_what_it_would_not_honour(http, body, words):
    assert words in http.refusal(GENERATE, {"token_ids": PROMPT} | body)


def test_routed_experts_are_transformers_in_vllms_form_on_every_route(http, model):
    asked = {"max_tokens": 5, "ignore_eos": True, "temperature": 0, "return_routed_experts": True}
    (cold,) = http.post(GENERATE, token_ids=PROMPT, cache_salt="routed", **asked)["choices"]
    reference, token_ids = load_reference(model), torch.tensor([PROMPT + cold["token_ids"][:-1]])
    logits = torch.stack(reference(token_ids, output_router_logits=True).router_logits, dim=1)
    expected = np.pad(logits.topk(reference.config.num_experts_per_tok).indices, ((0, 0), (1, 0), (0, 0)))
    assert (
        routed_in(cold).dtype == np.uint8 and np.array_equal(routed_in(cold), expected) and "hidden_states" not in cold
    )

    later = {"cache_salt": "routed", "routed_experts_prompt_start": 10, "capture": {"layers": [1]}}
    *_, last, _ = http.post("/v1/completions", prompt=PROMPT, stream=True, **asked | later)
    assert np.array_equal(routed_in(last["choices"][0]), expected[10:])
    (chat,) = http.post("/v1/chat/completions", messages=CHAT, capture={"layers": [1]}, **asked)["choices"]
    assert len(routed_in(chat)) == len(array_in(chat["hidden_states"]["layers"].pop("1")))
    assert not chat["hidden_states"]["layers"]


def test_flags_add_routed_experts_and_sampling_masks_to_every_reply(engine):
    with gateway_for(engine, enable_return_routed_experts=True, return_sampling_mask=True) as http:
        body = {"token_ids": PROMPT, "sampling_params": {"top_k": 3, "max_tokens": 4, "ignore_eos": True}}
        (choice,) = http.post(GENERATE, **body)["choices"]
        assert "needs a top_k" in http.refusal(GENERATE, {"token_ids": PROMPT})
    logits = engine.generate(PROMPT + choice["token_ids"], max_tokens=0, capture=Capture("logits")).hidden["logits"]
    assert choice["sampling_mask"] == np.sort(np.argsort(-logits[len(PROMPT) - 1 : -1])[:, :3]).tolist()
    assert len(routed_in(choice)) == len(PROMPT) + 3 and choice["logprobs"] is None


def test_an_adapter_is_loaded_named_as_the_model_and_unloaded(http, model, load_dir):
    adapter = {"lora_name": "policy", "lora_path": str(load_dir / "adapter")}
    assert http.send(LOAD, adapter) == (200, "Success: LoRA adapter 'policy' added successfully.")
    assert "already been loaded" in http.refusal(LOAD, adapter)
    assert http.send(LOAD, adapter | {"lora_path": "adapter", "load_inplace": True})[0] == 200
    (choice,) = http.post(GENERATE, model="policy", token_ids=PROMPT, max_tokens=1, logprobs=0)["choices"]
    expected = with_adapter(model, load_dir / "adapter")(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)
    assert choice["logprobs"]["content"][0]["logprob"] == pytest.approx(
        expected[choice["token_ids"][0]].item(), abs=1e-4
    )
    assert http.send("/v1/unload_lora_adapter", {"lora_name": "policy"})[0] == 200
    assert "policy" in http.refusal("/v1/unload_lora_adapter", {"lora_name": "policy"}, 404)
    assert "policy" in http.refusal(GENERATE, {"sampling_params": {"model": "policy"}, "token_ids": PROMPT}, 404)


def test_every_reply_names_the_weights_that_came_from_a_folder(http, engine, model, load_dir):
    before, changed = engine.info().weights_id, load_reference(model)
    changed.model.norm.weight.data *= 2
    changed.save_pretrained(load_dir / "step-1", max_shard_size="100KB")
    shutil.copytree(model, load_dir / "step-0")
    after = http.post(UPDATE, model_path="step-1")["system_fingerprint"]
    assert after == engine.info().weights_id != before
    assert np.array_equal(engine.weights("model.norm.weight"), changed.model.norm.weight.detach())
    for path, body in {
        GENERATE: {"token_ids": PROMPT, "max_tokens": 1},
        "/v1/completions": {"prompt": PROMPT, "max_tokens": 1},
        "/v1/chat/completions": {"messages": CHAT, "max_tokens": 1},
        "/v1/responses": {"input": "a", "max_output_tokens": 1},
        "/v1/messages": {"messages": CHAT, "max_tokens": 1},
        "/v1/embeddings": {"input": "a"},
        "/completion": {"prompt": "a", "n_predict": 1},
    }.items():
        assert http.post(path, **body)["system_fingerprint"] == after, path
        assert path == "/v1/embeddings" or after in http.send(path, body | {"stream": True})[1], path
    with ThreadPoolExecutor(40) as threads:  # more than the gateway has
        replies = list(threads.map(lambda _: http.post(UPDATE, model_path="step-0"), range(40)))
    assert {each["system_fingerprint"] for each in replies} == {before}


@pytest.mark.parametrize("route", [LOAD, UPDATE])
def test_no_path_or_link_leads_outside_the_load_dir(http, engine, model, load_dir, tmp_path, route):
    outside = shutil.copytree(load_dir / "adapter" if route == LOAD else model, tmp_path / "outside")
    own = load_dir / tmp_path.name
    (own / "files").mkdir(parents=True)
    (own / "link").symlink_to(outside)
    for file in outside.iterdir():
        (own / "files" / file.name).symlink_to(file)

    def refusal(path, status):
        body = {"lora_name": "a", "lora_path": str(path)} if route == LOAD else {"model_path": str(path)}
        return http.refusal(route, body, status)

    for path in outside, os.path.relpath(outside, load_dir), own / "link", own / "files", tmp_path / "absent", "a\0":
        assert "inside --load-dir" in refusal(path, 403)
    assert "No such file" in refusal("absent", 404)
    assert "Not a directory" in refusal("adapter/adapter_config.json", 400)

    (own / "odd").mkdir()
    os.mkfifo(own / "odd" / "adapter_config.json")
    index = {"weight_map": {"model.norm.weight": str(outside / "model.safetensors")}}
    (own / "odd" / "model.safetensors.index.json").write_text(json.dumps(index))
    assert str(own / "odd") in refusal(own / "odd", 400)
    assert not engine.adapters()


def test_a_link_that_appears_after_the_check_is_not_followed(tmp_path):
    root, secret = tmp_path / "root", tmp_path / "secret.json"
    root.mkdir()
    secret.write_text("secret")
    (root / "real.txt").write_text("own")
    (root / "a.json").symlink_to(root / "real.txt")

    async def swap_and_read(folder):
        (root / "real.txt").unlink()
        (root / "real.txt").symlink_to(secret)
        return (folder / "a.json").read_text()

    assert asyncio.run(read_folder(ServerConfig(load_dir=str(root)), ".", swap_and_read)) == "own"


def test_a_pause_takes_its_mode_from_the_query(http):
    def is_paused():
        return json.loads(http.send("/is_paused")[1])["is_paused"]

    assert "mode" in http.refusal("/pause?mode=sleep", "") and not is_paused()
    assert http.send("/pause?mode=wait&clear_cache=false", "") == (200, '{"status":"paused"}') and is_paused()
    assert "paused" in http.refusal(GENERATE, {"token_ids": PROMPT}, 503)
    assert http.send("/resume", "") == (200, '{"status":"resumed"}') and not is_paused()
    assert http.send("/reset_prefix_cache", "") == (200, '{"success":true}')


def test_no_route_changes_a_server_without_its_flags(tiny, tmp_path):
    with gateway_for(tiny) as http:
        for path in "/pause", "/resume", "/reset_prefix_cache", "/reset_encoder_cache":
            assert "--allow-load" in http.refusal(path, "")
        assert "--load-dir" in http.refusal(LOAD, {"lora_name": "a", "lora_path": str(tmp_path)}, 403)
        assert "--load-dir" in http.refusal(UPDATE, {"model_path": str(tmp_path)}, 403)
        assert "mixture of experts" in http.refusal(GENERATE, {"token_ids": [1], "return_routed_experts": True})
    with pytest.raises(LaunchError, match="give --allow-load too"), gateway_for(tiny, load_dir=str(tmp_path)):
        pass
    for folder in str(tmp_path / "absent"), "":
        with pytest.raises(LaunchError, match="is no folder"):
            Gateway(ServerConfig(port=0, allow_load=True, load_dir=folder))
    with pytest.raises(LaunchError, match="--return-sampling-mask needs logprobs, which is denied"):
        ServerConfig(return_sampling_mask=True, deny=["logprobs"])
