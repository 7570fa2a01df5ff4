"""The experts that each token was sent to. The census compares every type's with transformers' too."""

import numpy as np
import pytest
import torch

from omni import Capture, Program, RequestError, Steer
from tests.hooked_sites import by_block, routing_of
from tests.model_types import load_reference, save_tiny_type
from tests.servers import serve_in_thread
from tests.tiny_models import save_tiny_model

ROUTING = Capture(["routed_experts", 1])
GREEDY = {"max_tokens": 12, "ignore_eos": True}
PROMPT = list(range(40, 90))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = save_tiny_type("qwen3_moe", tmp_path_factory.mktemp("mixture"))
    with serve_in_thread(model=str(folder), device="cpu", max_num_batched_tokens=32) as client:
        yield client, load_reference(folder)


def test_they_are_the_top_of_transformers_router_logits_also_after_a_prefix_hit(mixture):
    client, model = mixture
    cold = client.generate(PROMPT, capture=ROUTING, **GREEDY)
    warm, other = client.map([PROMPT, [*PROMPT[:40], 7, 8]], capture=ROUTING, **GREEDY)
    assert client.stats().cached_tokens == 48 + 32
    for result in cold, warm, other:
        token_ids = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
        logits = torch.stack(model(token_ids, output_router_logits=True).router_logits, dim=1)
        expected = logits.topk(model.config.num_experts_per_tok).indices.flatten(1).numpy()
        assert np.array_equal(result.hidden["routed_experts"], expected)


def test_a_steer_of_the_router_shows_in_them(mixture):
    client, model = mixture
    bias = np.zeros(model.config.num_experts)
    bias[3] = 100
    result = client.generate(PROMPT, capture=ROUTING, steer=Steer("router_logits.1", bias), **GREEDY)
    assert (by_block(result, model.config.num_hidden_layers)[:, 1] == 3).any(axis=1).all()


@pytest.mark.parametrize("implementation", ["batched", "plain"])
def test_a_router_with_groups_and_a_dense_first_block(tmp_path, implementation):
    folder = save_tiny_type("deepseek_v3", tmp_path, first_k_dense_replace=1)
    with serve_in_thread(model=str(folder), device="cpu", implementation=implementation) as client:
        result = client.generate(PROMPT, capture=ROUTING, **GREEDY)
        routing = by_block(result, client.info().num_layers)
    assert np.array_equal(routing, routing_of(load_reference(folder), PROMPT + result.token_ids[:-1]))
    assert (routing[:, 0] == -1).all() and (routing[:, 1:] >= 0).all()


def test_ids_that_bfloat16_lacks_arrive_as_they_are(tmp_path):
    folder = save_tiny_model("qwen3_moe", tmp_path, num_experts=300, moe_intermediate_size=16, num_hidden_layers=2)
    with serve_in_thread(model=str(folder), device="cpu", dtype="bfloat16") as client:
        steer = Steer("router_logits.1", 100.0 * (np.arange(300) == 299))
        assert (by_block(client.generate([1], capture=ROUTING, steer=steer), 2)[:, 1, -1] == 299).all()


def test_they_can_only_be_read_and_only_as_they_are(mixture, tiny):
    client, _ = mixture
    width = client.info().sites["routed_experts"]

    def reroute(sites):
        sites["routed_experts"] = sites["routed_experts"] * 0

    for options in {"steer": Steer("routed_experts", np.ones(width))}, {"program": Program(reroute)}:
        with pytest.raises(RequestError, match="can only be read"):
            client.generate(PROMPT, **options)
    with pytest.raises(RequestError, match="holds ids"):
        client.generate(PROMPT, capture=Capture("routed_experts", dtype="bfloat16"))
    with pytest.raises(RequestError, match="a mixture of experts"):
        tiny.generate(PROMPT, capture=ROUTING)


def test_they_are_not_offered_where_the_experts_get_other_ids_than_the_router_chose(tmp_path):
    with serve_in_thread(model=str(save_tiny_type("longcat_flash", tmp_path)), device="cpu") as client:
        assert "routed_experts" not in client.info().sites
