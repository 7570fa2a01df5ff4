"""Checkpoints that SGLang reads in their quantised form, against transformers on the weights that they stand for."""

import numpy as np
import pytest

from omni import Capture, RequestError
from tests.sglang.servers import prompt_of, serve_on_sglang
from tests.tiny_models import Reference, save_tiny_model
from tests.weights.calibration import compress

FLOAT16_ERROR = 1e-2  # of a row's norm. SGLang's quantised products take only 16 bits


@pytest.mark.parametrize(
    ("preset", "device", "tp"),
    [
        ("W8A8", "cpu", 1),
        ("W8A8", "cpu", 2),
        pytest.param("W8A16", "cuda", 1, marks=pytest.mark.gpu),
        pytest.param("W4A16", "cuda", 1, marks=pytest.mark.gpu),
    ],
)
def test_a_quantised_checkpoint_has_its_sites_and_takes_no_update(preset, device, tp, tmp_path):
    whole = save_tiny_model("llama", tmp_path / "whole", hidden_size=256, intermediate_size=512)
    reference, prompt = Reference(whole), prompt_of(20, 0)
    reference.model.load_state_dict(compress(whole, tmp_path, preset), strict=False)
    with serve_on_sglang(model=str(tmp_path), device=device, tp=tp, allow_load=True) as client:
        info = client.info()
        assert (info.quantization, info.dtype) == ("compressed-tensors", "float16")
        assert info.sites.keys() >= {"q.1", "z.1", "resid_mid.1", "mlp_act.1", "mlp_out.1"}
        hidden = client.generate(prompt, max_tokens=1, capture=Capture("all", dtype="float32")).hidden
        with pytest.raises(RequestError, match="not supported on the SGLang backend for quantised"):
            client.update_weights({"model.norm.weight": np.ones(256, np.float32)})
    assert len(hidden) == reference.num_layers + 1
    for layer, rows in hidden.items():
        expected = reference.states(prompt)[layer]
        errors = np.linalg.norm(rows - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.max() <= FLOAT16_ERROR
