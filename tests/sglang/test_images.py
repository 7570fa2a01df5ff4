"""Images through SGLang's own encoders, against transformers on the whole chat."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from omni import Capture, RequestError
from tests.media_types import sample, save_tiny_media_type, try_media_in_server
from tests.sglang.servers import serve_on_sglang


def save_as_published(model_type, folder):
    """SGLang finds an image by the mark before it, and reads fields that transformers has since made implicit."""
    save_tiny_media_type(model_type, folder)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["in_chans"] = 3
    config["text_config"]["rope_parameters"]["mrope_interleaved"] = model_type.startswith("qwen3")
    template = (folder / "chat_template.jinja").read_text()
    if "<vision_start>" not in template:
        (folder / "chat_template.jinja").write_text(template.replace("<image>", "<vision_start><image><vision_end>"))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("model_type", "tp"), [("qwen2_vl", 1), ("qwen2_5_vl", 1), ("qwen3_vl", 1), ("qwen3_vl", 2)])
def test_two_images_cut_across_steps_cold_and_cached(model_type, tp, tmp_path):
    trial = try_media_in_server(save_as_published(model_type, tmp_path), serve_on_sglang, tp=tp)
    assert trial.matched == ["image"] and "the SGLang backend takes only images" in trial.refused["video"]


@pytest.mark.gpu
def test_qwen3_5_reads_images(tmp_path):
    settings = {"device": "cuda", "dtype": "float32", "sglang_arg": ["attention_backend=triton"]}
    assert try_media_in_server(save_as_published("qwen3_5", tmp_path), serve_on_sglang, **settings).matched == ["image"]


def test_prompt_logprobs_of_an_image_are_refused(tmp_path):
    with (
        serve_on_sglang(model=str(save_as_published("qwen3_vl", tmp_path))) as client,
        pytest.raises(RequestError, match="prompt_logprobs with media is not supported"),
    ):
        client.generate(sample("image", 0, 1)[0], prompt_logprobs=0)


def test_an_image_is_encoded_again_after_an_update_of_its_encoder(tmp_path):
    weights = load_file(save_as_published("qwen2_vl", tmp_path) / "model.safetensors")
    name = next(name for name in weights if name.endswith("merger.mlp.2.weight"))
    asked = {"prompt": sample("image", 0, 1)[0], "max_tokens": 0, "capture": Capture([0], "media")}
    with serve_on_sglang(model=str(tmp_path), allow_load=True) as client:
        before = client.generate(**asked).hidden[0]
        client.update_weights({name: 2 * weights[name]})
        assert not np.allclose(client.generate(**asked).hidden[0], before, atol=1e-3)
