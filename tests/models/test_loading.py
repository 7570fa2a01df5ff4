"""Loading one of transformers' models without its floats, and what a launch remembers for the next."""

import os

import huggingface_hub.utils._cache_assets
import pytest
import torch
from safetensors.torch import load_file, save_file

from omni import Capture
from omni.models import notebook
from omni.models.deferred import DeferredWeight, held, stored
from omni.models.live_weights import Rounding
from omni.models.multimodal.encoder import ModelEncoder
from omni.models.transformers.parity import ParityCheck
from omni.models.weights import StoredWeights
from omni.models.weights_id import WeightDigests
from tests.media_types import save_tiny_media_type, try_media_in_server
from tests.model_types import assert_like_transformers, check_updates, load_reference, save_tiny_type, try_in_server
from tests.models.driver import load
from tests.servers import serve_in_thread

ASKED = {"max_tokens": 4, "ignore_eos": True, "capture": Capture([1, "final"])}


def in_bfloat16(folder):
    tensors = load_file(path := folder / "model.safetensors")
    save_file({name: each.bfloat16() if each.is_floating_point() else each for name, each in tensors.items()}, path)
    return folder


@pytest.fixture
def pages(tmp_path, monkeypatch):
    (folder := tmp_path / "pages").mkdir()
    monkeypatch.setattr(notebook, "cached_assets_path", lambda *_: folder)
    return folder


@pytest.fixture
def checks(monkeypatch):
    """Grows with each parity check."""
    made, verify = [], ParityCheck.verify
    monkeypatch.setattr(ParityCheck, "verify", lambda *args: made.append(1) or verify(*args))
    return made


def test_a_deferred_weight_is_read_only_for_its_values_and_then_as_it_is_stored():
    values, reads = torch.randn(2, 6, 4).bfloat16(), []
    first, second = (
        DeferredWeight(lambda own=each: reads.append(1) or own, each.shape, each.dtype, each.device) for each in values
    )
    joined = torch.cat([first.float(), second.float()]).view(2, 6, 4).mT.chunk(2, dim=1)[1][0]
    assert (joined.shape, joined.dtype, reads) == ((2, 6), torch.float32, [])
    assert stored(joined).dtype is torch.bfloat16 and torch.equal(joined + 0, values[0].T[2:].float())
    weight, rows = held(joined, torch.float32), torch.randn(3, 6)
    reads.clear()
    torch.testing.assert_close(torch.nn.functional.linear(rows, weight), rows @ values[0, :, 2:].float())
    assert not reads


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "mixtral", "gpt_oss", "qwen3_5_text", "rwkv:8-blocks"])
def test_a_sixteen_bit_checkpoint_is_served_as_transformers_runs_it_in_float32(tmp_path, model_type):
    folder = in_bfloat16(save_tiny_type(model_type, tmp_path))
    with serve_in_thread(model=str(folder), device="cpu", allow_load=True) as client:
        assert_like_transformers(client.generate(list(range(5, 30)), **ASKED), load_reference(folder))
        check_updates(client, folder, list(range(5, 30)))


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_moe"])
def test_a_model_that_is_quantised_never_has_more_than_a_few_of_its_matrices_as_floats(
    tmp_path, monkeypatch, model_type
):
    folder = in_bfloat16(save_tiny_type(model_type, tmp_path, num_hidden_layers=12, layer_types=None))
    read, alive, peaks = StoredWeights.tensor, [], []

    def counted(weights, name):
        tensor = read(weights, name)
        alive.append((torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
        peaks.append(sum(size for storage, size in alive if not storage.expired()))
        return tensor

    monkeypatch.setattr(StoredWeights, "tensor", counted)
    load(folder, implementation="batched", rounding=Rounding(8))
    assert max(peaks) < (folder / "model.safetensors").stat().st_size / 3


@pytest.mark.parametrize("model_type", ["gemma3_text", "mamba"])
def test_a_second_launch_skips_the_checks_and_serves_the_same(tmp_path, pages, checks, monkeypatch, model_type):
    folder, infos = save_tiny_type(model_type, tmp_path / "model"), []
    for _ in range(2):
        with serve_in_thread(model=str(folder), device="cpu", state_cache_mb=1, kv_cache_tokens=160) as client:
            infos.append(client.info())
        num_checks = len(checks)
        monkeypatch.setattr(WeightDigests, "read", None)
        checks.clear()
    assert infos[0] == infos[1] and num_checks == 0
    try_in_server(folder)
    assert not checks


def test_other_weights_settings_or_code_and_a_damaged_page_are_checked_again(tmp_path, pages, checks, monkeypatch):
    folder = save_tiny_type("gpt2", tmp_path / "model")

    def launch(**settings):
        checks.clear()
        with serve_in_thread(model=str(folder), device="cpu", **settings) as client:
            return bool(checks), client.info().weights_id

    assert (first := launch())[0] and launch() == (False, first[1]) and launch(quantize="int8")[0]
    status, tensors = (path := folder / "model.safetensors").stat(), load_file(path)
    save_file({name: each * 2 for name, each in tensors.items()}, path, {"format": "pt"})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (changed := launch())[0] and changed[1] != first[1]
    for page in pages.iterdir():
        page.write_bytes(page.read_bytes()[:50])
    assert launch() == changed
    monkeypatch.setattr(notebook, "_code", lambda: "edited")
    assert launch() == changed and not launch()[0]


def test_a_check_that_failed_once_runs_again(tmp_path, pages, monkeypatch):
    settings, verify = {"model": str(save_tiny_type("gpt2", tmp_path / "model")), "device": "cpu"}, ParityCheck.verify
    with monkeypatch.context() as patches:
        patches.setattr(ParityCheck, "verify", lambda check, decoder: verify(check, decoder) / (not decoder.graph_safe))
        with serve_in_thread(**settings) as client:
            assert client.info().implementation == "plain"
    with serve_in_thread(**settings) as client:
        assert client.info().implementation == "batched"


def test_a_launch_needs_no_place_to_remember_in(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(huggingface_hub.utils._cache_assets, "HF_ASSETS_CACHE", tmp_path / "file" / "assets")
    with serve_in_thread(model=str(save_tiny_type("gpt2", tmp_path / "model")), device="cpu") as client:
        assert client.info().implementation == "batched"


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl"])
def test_a_second_launch_encodes_no_trial_and_serves_the_same_media(tmp_path, pages, monkeypatch, model_type):
    folder = save_tiny_media_type(model_type, tmp_path / "model")
    first = try_media_in_server(folder)
    with monkeypatch.context() as patches:
        patches.delattr(ModelEncoder, "encode")
        with serve_in_thread(model=str(folder), device="cpu") as client:
            assert "image" in client.info().media
    assert try_media_in_server(folder) == first
