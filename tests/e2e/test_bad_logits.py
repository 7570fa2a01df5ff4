"""A request whose states overflow fails, and doesn't go on with tokens drawn from NaN."""

import pytest

from omni import OmniError
from tests.overflowing import BAD, assert_an_overflow_spares_its_prefix, save_overflowing_model
from tests.servers import serve_in_thread
from tests.tiny_models import Reference


def test_only_the_request_whose_logits_are_nan_fails(tmp_path):
    model = save_overflowing_model(tmp_path / "model")
    with serve_in_thread(model=str(model), device="cpu") as client:
        for options in ({}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}, {"logprobs": 1}):
            with pytest.raises(OmniError, match="logits at position 1 hold NaN"):
                client.generate([1, BAD], max_tokens=4, **options)
        with pytest.raises(OmniError, match="logits at position 0 hold NaN"):
            client.generate([BAD, 1, 2], max_tokens=0, prompt_logprobs=0)
        neighbour = client.stream([1, 2, 3], max_tokens=100, logit_bias={BAD: -100}, ignore_eos=True)
        with pytest.raises(OmniError, match="logits at position 2 hold NaN"):
            client.generate([1, 2], max_tokens=4, logit_bias={BAD: 100})
        assert sum(len(chunk.token_ids) for chunk in neighbour) == 100
        assert client.generate([4, 5], max_tokens=1).token_ids == Reference(model).greedy([4, 5], 1)


@pytest.mark.parametrize("model_type", ["llama", "llama4_text"])
def test_an_overflow_spoils_no_cached_prefix(tmp_path, model_type):
    """Llama 4's attention is in chunks, and so is a masked product in torch."""
    with serve_in_thread(model=str(save_overflowing_model(tmp_path / "model", model_type)), device="cpu") as client:
        assert_an_overflow_spares_its_prefix(client)
