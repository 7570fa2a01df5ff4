"""A model whose states overflow for one token."""

import pytest

from omni import Client, OmniError
from tests.overflowing import BAD, assert_an_overflow_spares_its_prefix, save_overflowing_model
from tests.sglang.servers import SMALL_BUDGETS, Served
from tests.tiny_models import Reference


def test_only_the_request_whose_logits_are_nan_fails(tmp_path):
    model = save_overflowing_model(tmp_path / "model")
    flags = ["--backend", "sglang", "--no-http", "--capture-layers", "final", *SMALL_BUDGETS]
    with Served(model, tmp_path / "log", *flags) as server, Client(server.wait_ready().address, timeout=60) as client:
        assert_an_overflow_spares_its_prefix(client)
        neighbour = client.stream([1, 2, 3], max_tokens=100, logit_bias={BAD: -100}, ignore_eos=True)
        for prompt, options, position in [
            ([1, BAD], {}, 1),
            ([1] * 50 + [BAD], {"temperature": 1}, 50),
            ([1, 2], {"logit_bias": {BAD: 100}}, 2),
            ([BAD, 2, 3], {"max_tokens": 0, "prompt_logprobs": 1}, 0),
        ]:
            with pytest.raises(OmniError, match=f"logits at position {position} hold NaN"):
                client.generate(prompt, **{"max_tokens": 4} | options)
        assert sum(len(chunk.token_ids) for chunk in neighbour) == 100
        assert client.generate([4, 5], max_tokens=1).token_ids == Reference(model).greedy([4, 5], 1)
