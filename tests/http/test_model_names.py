"""Which `model` a server answers to must not change as adapters come and go."""

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

from omni import Lora
from tests.http.support import CHAT, gateway_for
from tests.servers import serve_in_thread

BODIES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/embeddings": {"input": "a"},
    "/completion": {"prompt": "a", "n_predict": 1},
}


def test_a_server_that_can_load_adapters_refuses_unknown_names_from_its_launch(tiny_llama):
    module = "model.layers.0.self_attn.o_proj"
    adapter = Lora({module: np.ones((1, 64), np.float32)}, {module: np.ones((64, 1), np.float32)})
    settings = {"model": str(tiny_llama), "served_model_name": "base", "device": "cpu", "allow_load": True}
    with serve_in_thread(**settings) as client, gateway_for(client) as http:

        def statuses(*names):
            return [{http.send(path, body | {"model": name})[0] for path, body in BODIES.items()} for name in names]

        assert statuses("base", None, "policy", "any") == [{200}, {200}, {404}, {404}]
        client.load("policy", adapter)
        assert statuses("base", "policy", "any") == [{200}, {200}, {404}]
        client.unload("policy")
        assert statuses("base", "policy") == [{200}, {404}]
        with pytest.raises(InvalidStatus, match="404"), http.openai.realtime.connect(model="policy"):
            pass


def test_a_server_that_can_have_no_adapter_takes_any_name(tiny_http, tiny):
    reply = tiny_http.openai.completions.create(model="any", prompt="a", max_tokens=1)
    assert reply.model == tiny.info().model


@pytest.mark.parametrize("path", BODIES)
def test_a_server_that_can_have_no_adapter_ignores_the_type_of_model_too(fake_http, path):
    assert fake_http.send(path, BODIES[path] | {"model": 0})[0] == 200
