"""Features by a hub name, from a mock of the hub that serves a folder."""

import hashlib
import json
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
import pytest

from omni import Capture, Features
from tests.loadables.support import (
    ROWS,
    assert_gives,
    edit_json,
    save_gemma_scope,
    save_gemma_scope_2,
    save_saelens_transcoder,
    save_sparsify,
    sparsify_features,
)
from tests.servers import serve_in_thread


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        path = unquote(self.path.partition("?")[0]).removeprefix("/api/models")
        owner, name, action, revision, *inside = path.split("/")[1:]
        repository = self.server.root / owner / name
        target, headers = repository.joinpath(*inside), {"X-Repo-Commit": self.server.commit}
        if name == "gated":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif not repository.is_dir():
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif action == "tree" and target.is_dir():
            paths = [each.relative_to(repository).as_posix() for each in target.iterdir()]
            self.reply(
                200, json.dumps([{"type": "directory", "path": path, "oid": "0"} for path in paths]).encode(), {}
            )
        elif target.is_file() and revision in ("main", self.server.commit):
            content = target.read_bytes()
            self.reply(200, content, headers | {"ETag": hashlib.sha1(content).hexdigest()})
        else:
            self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root, server.commit, server.requests = tmp_path / "hub", "c" * 40, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        cache = {"cache_dir": tmp_path / "cache"}
        for name, function in {
            "hf_hub_download": partial(api.hf_hub_download, **cache),
            "try_to_load_from_cache": partial(huggingface_hub.try_to_load_from_cache, **cache),
            "list_repo_tree": api.list_repo_tree,
        }.items():
            monkeypatch.setattr(f"omni.loadables.hub.{name}", function)
        yield server
        server.shutdown()


def downloads(hub):
    return sorted(path.split("/", 5)[5] for method, path in hub.requests if method == "GET" and "/resolve/" in path)


def test_only_the_named_folder_is_fetched_and_only_once(hub):
    save_sparsify(hub.root / "test/saes/layers.0")
    coder = save_sparsify(hub.root / "test/saes/layers.1", k=9)
    features = Features.from_pretrained("test/saes", "layers.1")
    assert_gives(features, sparsify_features(coder, ROWS), coder(ROWS).sae_out)
    assert downloads(hub) == ["layers.1/cfg.json", "layers.1/sae.safetensors"]
    hub.requests.clear()
    for name in "test/saes/layers.1", "test/saes/layers.1/", "test/saes/layers.1/sae.safetensors":
        assert Features.from_pretrained(name).site == "resid_post.1"
    assert hub.requests == []


def test_saelens_is_read_from_the_top_of_a_repository(hub):
    transcoder = save_saelens_transcoder(hub.root / "test/one")
    assert_gives(Features.from_pretrained("test/one"), transcoder.encode(ROWS), transcoder(ROWS))


def test_gemma_scope_has_its_site_by_its_name_and_by_its_path_in_the_cache(hub, tmp_path):
    repository, folder = "google/gemma-scope-9b-it-res", "layer_20/width_16k/average_l0_14"
    sae = save_gemma_scope(hub.root, repository, folder)
    assert_gives(features := Features.from_pretrained(repository, folder), sae.encode(ROWS), sae(ROWS))
    [cached] = (tmp_path / "cache").rglob("params.npz")
    assert features.site == Features.from_pretrained(cached).site == "resid_post.20"


@pytest.mark.parametrize("has_config", [True, False])
def test_gemma_scope_2_is_fetched_without_its_examples(hub, has_config):
    repository, folder = "google/gemma-scope-2-1b-pt", "attn_out/layer_1_width_16k_l0_big"
    save_gemma_scope_2(hub.root, repository, folder, has_config)
    (hub.root / repository / folder / "examples.safetensors").write_text("large")
    assert Features.from_pretrained(repository, folder).site == "z.1"
    assert downloads(hub) == [f"{folder}/config.json"] * has_config + [f"{folder}/params.safetensors"]
    hub.requests.clear()
    assert Features.from_pretrained(repository, folder).site == "z.1"
    assert hub.requests == []


def test_the_training_config_of_an_old_sparsify_is_fetched_from_the_folder_above(hub):
    save_sparsify(hub.root / "test/old/layers.1.mlp")
    edit_json(hub.root / "test/old/layers.1.mlp/cfg.json", without=["transcode"])
    (hub.root / "test/old/config.json").write_text('{"transcode": true}')
    assert Features.from_pretrained("test/old/layers.1.mlp").output_site == "mlp_out.1"


def test_a_folder_that_was_missing_is_found_once_it_is_uploaded(hub):
    save_sparsify(hub.root / "test/saes/layers.0")
    Features.from_pretrained("test/saes/layers.0")
    with pytest.raises(ValueError, match="it has none of"):
        Features.from_pretrained("test/saes/layers.1")
    save_sparsify(hub.root / "test/saes/layers.1")
    hub.commit = "d" * 40
    assert Features.from_pretrained("test/saes/layers.1").site == "resid_post.1"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("test/saes", "It holds layers.0"),
        ("test/saes/layers.0/params.npz", "there is no params.npz"),
        ("test/saes/../other", "can't have '..'"),
        ("test/unknown", "neither a folder nor on the hub"),
        ("test/gated", "is gated"),
    ],
)
def test_a_wrong_name_is_explained(hub, name, words):
    save_sparsify(hub.root / "test/saes/layers.0")
    with pytest.raises(ValueError, match=words):
        Features.from_pretrained(name)


def test_a_path_on_disk_is_not_taken_for_a_hub_name(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_sparsify(tmp_path / "saes/layers.1")
    assert Features.from_pretrained("saes/layers.1").site == "resid_post.1"
    for read, name in (Features.from_pretrained, "saes/layers.2"), (Features.from_saelens, "test/saes"):
        with pytest.raises(ValueError, match="doesn't exist"):
            read(name)
    assert hub.requests == []


def test_the_light_client_says_what_a_hub_name_needs(monkeypatch):
    monkeypatch.delitem(sys.modules, "omni.loadables.hub")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match="pip install huggingface_hub"):
        Features.from_pretrained("test/saes")


def test_a_server_launches_with_a_hub_name(hub, tiny_llama):
    save_sparsify(hub.root / "test/saes/layers.1")
    with serve_in_thread(model=str(tiny_llama), device="cpu", features=["mine=test/saes/layers.1"]) as client:
        assert client.generate([1], max_tokens=0, capture=Capture(2, features="mine")).hidden[2].any()
