"""A tiny model whose states overflow once it reads the token `BAD`."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from omni import Capture, OmniError
from tests.tiny_models import save_tiny_model

BAD = 200


def save_overflowing_model(folder, model_type="llama"):
    """Its LM head is not tied to its embeddings, or every request's logits would hold NaN."""
    model = save_tiny_model(model_type, folder, tie_word_embeddings=False)
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][BAD] = float("inf")
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


def assert_an_overflow_spares_its_prefix(client):
    capture = Capture(["final"])  # an early exit would have a cache of its own
    client.generate([7] * 20 + [BAD, 1], max_tokens=0, capture=capture)  # it asks for no logits, so it doesn't fail
    with pytest.raises(OmniError, match="hold NaN"):
        client.generate([8] * 20 + [BAD, 1], max_tokens=1, capture=capture)
    for token in (7, 7, 8, 8):  # computed, and then recalled
        assert np.isfinite(client.generate([token] * 20 + [2], max_tokens=1, capture=capture).hidden["final"]).all()
