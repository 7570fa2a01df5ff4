import hashlib
import json
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from omni import Engine
from omni.checkpoint import Checkpoint
from omni.errors import LaunchError
from tests.forking import spawning
from tests.tiny_models import Reference, save_tiny_model
from tests.weights.gguf_files import write_gguf
from tests.weights.write_checkpoints import WRITTEN

COMMIT = "c" * 40
INDEX = "model.safetensors.index.json"
WEIGHTS = safetensors.numpy.save({"weight": np.ones(64, np.float32)})
DESCRIPTION = {"config.json": b'{"eos_token_id": 2}', "tokenizer.json": b"{}", "chat_template.jinja": b"hi"}
SHARDS = {
    INDEX: json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}}).encode(),
    "1.safetensors": WEIGHTS,
    "2.safetensors": WEIGHTS,
}
CLUTTER = {"consolidated.safetensors": WEIGHTS, "pytorch_model.bin": b"x", "original/tokenizer.model": b"x"}
GGUF_NAMES = [
    *(f"a-{tag}.gguf" for tag in ("UD-Q4_K_M", "Q4_K_M", "UD-Q4_K_XL", "BF16", "F16", "Q2_K_L", "4k-Q5_0", "8k-Q5_0")),
    *("mmproj-F16.gguf", "mtp-a-Q8_0.gguf", "Q8_0/a.gguf", "a.i1-IQ4_XS.gguf", "a_q4_0-it.gguf"),
    *("MTP/a-Q8_0.gguf", "a-F16-imatrix.gguf", "a-F16-00001-of-00002.gguf", "a-F16-00002-of-00002.gguf"),
]
REPOS = {
    "single": DESCRIPTION | CLUTTER | {"model.safetensors": WEIGHTS},
    "sharded": DESCRIPTION | CLUTTER | SHARDS,
    "pickled": DESCRIPTION | CLUTTER,
    "gated": DESCRIPTION,
    "gguf": dict.fromkeys(GGUF_NAMES, (WRITTEN / "Q8_0.gguf").read_bytes()),
}


class HubHandler(BaseHTTPRequestHandler):
    """As much of the hub's API as a download needs, for the repositories `test/NAME`."""

    def do_GET(self):
        self.server.requests.append(self.path)
        _owner, repo, *rest = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
        if repo not in REPOS:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif rest[:1] == ["tree"]:
            tree = [{"type": "file", "path": k, "size": len(v), "oid": digest(v)} for k, v in REPOS[repo].items()]
            self.reply(200, json.dumps(tree).encode(), {})
        elif rest[:1] != ["resolve"]:
            self.reply(200, json.dumps({"id": f"test/{repo}", "sha": COMMIT}).encode(), {})
        elif repo == "gated":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            content = REPOS[repo]["/".join(rest[2:])]
            self.reply(200, content, {"X-Repo-Commit": COMMIT, "ETag": digest(content)})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        server.endpoint = endpoint
        server.download = partial(huggingface_hub.snapshot_download, endpoint=endpoint, cache_dir=tmp_path, token=False)
        monkeypatch.setattr("omni.checkpoint.snapshot_download", server.download)
        monkeypatch.setattr("omni.checkpoint.list_repo_files", huggingface_hub.HfApi(endpoint, False).list_repo_files)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
        yield server
        server.shutdown()


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def files_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("repo", "weights", "index"),
    [("single", ["model.safetensors"], []), ("sharded", ["1.safetensors", "2.safetensors"], [INDEX])],
)
def test_only_needed_files_are_fetched_and_weights_only_on_demand(hub, repo, weights, index):
    checkpoint = Checkpoint.open(f"test/{repo}")
    assert (checkpoint.name, checkpoint.config) == (f"test/{repo}", {"eos_token_id": 2})
    assert files_in(checkpoint.folder) == set(DESCRIPTION)
    assert checkpoint.weight_files() == [checkpoint.folder / name for name in weights]
    assert files_in(checkpoint.folder) == {*DESCRIPTION, *weights, *index}


@pytest.mark.parametrize("name", ["test/single", "test/sharded"])
def test_cached_model_opens_without_asking_the_hub(hub, name):
    cold = Checkpoint.open(name).weight_files()
    hub.requests.clear()
    assert Checkpoint.open(name).weight_files() == cold
    assert hub.requests == []


@pytest.mark.parametrize("name", ["test/single", "test/sharded"])
def test_only_the_first_opening_says_that_it_downloads(hub, name, caplog):
    for _ in range(2):
        Checkpoint.open(name).weight_files()
    [record] = [record for record in caplog.records if record.name == "omni.progress"]
    assert f"downloading the weights of {name}" in record.getMessage()


@pytest.mark.parametrize(
    ("suffix", "file"),
    [
        (":Q4_K_M", "a-Q4_K_M.gguf"),
        (":UD-Q4_K_M", "a-UD-Q4_K_M.gguf"),
        (":q4_k_xl", "a-UD-Q4_K_XL.gguf"),
        (":F16", "a-F16.gguf"),
        (":Q8_0", "Q8_0/a.gguf"),
        (":IQ4_XS", "a.i1-IQ4_XS.gguf"),
        (":Q4_0", "a_q4_0-it.gguf"),
        ("/Q8_0/a.gguf", "Q8_0/a.gguf"),
    ],
)
def test_a_tag_or_a_path_fetches_one_gguf_file_and_only_once(hub, suffix, file, tmp_path):
    checkpoint = Checkpoint.open(f"test/gguf{suffix}")
    snapshot = tmp_path / "models--test--gguf/snapshots" / COMMIT
    assert (checkpoint.gguf, checkpoint.revision) == (snapshot / file, COMMIT)
    assert list(snapshot.rglob("*.gguf")) == [snapshot / file]
    hub.requests.clear()
    assert Checkpoint.open(f"test/gguf{suffix}") == checkpoint
    assert hub.requests == []


@spawning()
def test_a_tag_serves_a_gguf_model_that_is_in_parts(hub, tmp_path, monkeypatch, capfd):
    folder = save_tiny_model("qwen3", tmp_path / "float")
    write_gguf(folder, tmp_path / "a-F32.gguf", split_max_tensors=20)
    monkeypatch.setitem(REPOS, "parts", {f"F32/{path.name}": path.read_bytes() for path in tmp_path.glob("*-of-*")})
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    with Engine("test/parts:F32", device="cpu") as engine:
        assert "downloading test/parts/F32/a-F32-00001-of-00003.gguf" in capfd.readouterr().err
        assert (engine.info().model, engine.info().revision) == ("test/parts:F32", COMMIT)
        assert engine.generate([1, 2], max_tokens=5, ignore_eos=True).token_ids == Reference(folder).greedy([1, 2], 5)


def test_partly_cached_model_is_completed(hub):
    hub.download("test/single", allow_patterns=["config.json", "tokenizer.json"])
    assert files_in(Checkpoint.open("test/single").folder) == set(DESCRIPTION)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("test/absent", "'test/absent' is neither a folder nor on the hub"),
        ("test/gated", "'test/gated' is gated.*HF_TOKEN"),
        ("test/pickled", "'test/pickled' has no model.safetensors or"),
        ("test/gguf", "has no config.json.*'owner/model:Q4_K_M'"),
        ("test/gguf:Q2_K", "no file is tagged Q2_K, and its models are .*a-Q2_K_L.gguf"),
        ("test/gguf:Q5_0", "Q5_0 fits a-4k-Q5_0.gguf and a-8k-Q5_0.gguf"),
        ("test/gguf/b.gguf", "test/gguf has no file b.gguf"),
        ("test/single:Q4_K_M", "holds no model as a GGUF file"),
        ("test/absent:Q4_K_M", "'test/absent' is neither a folder nor on the hub"),
        ("a--b/c:Q4_K_M", "is neither a folder nor a hub name"),
        ("/no/such/folder", "'/no/such/folder' is neither a folder nor a hub name"),
        ("", "'' is neither a folder nor a hub name"),
    ],
)
def test_unavailable_model_is_refused_in_one_line(hub, name, cause):
    with pytest.raises(LaunchError, match=cause) as refusal:
        Checkpoint.open(name).weight_files()
    assert "\n" not in str(refusal.value)


def test_unreachable_hub_is_named_as_the_cause(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(LaunchError, match=r"'test/single' is not a folder, and fetching it from the hub failed: .+$"):
        Checkpoint.open("test/single")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no config.json"),
        ({"config.json": b"{"}, "config.json can't be read as JSON"),
        ({"config.json": b"[]"}, "must hold a JSON object"),
        ({"config.json": b'{"eos_token_id": "</s>"}'}, "eos_token_id .* not '</s>'"),
        (DESCRIPTION, "has no model.safetensors or"),
        (DESCRIPTION | {INDEX: b"{}"}, "has no weight_map"),
        (DESCRIPTION | {INDEX: SHARDS[INDEX], "1.safetensors": WEIGHTS}, "lacks the shard 2.safetensors"),
        (DESCRIPTION | SHARDS | {"2.safetensors": WEIGHTS[:-4]}, "2.safetensors is not a valid safetensors file"),
        (DESCRIPTION | {"model.safetensors": b"version https://git-lfs"}, "is not a valid safetensors file"),
    ],
)
def test_broken_folder_is_refused_in_one_line(tmp_path, files, cause):
    with pytest.raises(LaunchError, match=cause) as refusal:
        Checkpoint.open(write(tmp_path, files)).weight_files()
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (DESCRIPTION, {2}),
        (DESCRIPTION | {"generation_config.json": b'{"eos_token_id": [5, 7]}'}, {5, 7}),
        (DESCRIPTION | {"generation_config.json": b'{"eos_token_id": 0}'}, {0}),
        (DESCRIPTION | {"generation_config.json": b'{"eos_token_id": null}'}, {2}),
        ({"config.json": b'{"text_config": {"eos_token_id": 1}}'}, {1}),
        ({"config.json": b"{}"}, set()),
    ],
)
def test_generation_config_decides_the_end_tokens(tmp_path, files, expected):
    assert Checkpoint.open(write(tmp_path, files)).eos_token_ids == expected


def test_checkpoints_are_read_without_torch_or_transformers(tmp_path):
    program = (
        "import sys; from omni.checkpoint import Checkpoint; Checkpoint.open(sys.argv[1]).weight_files();"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, write(tmp_path, DESCRIPTION | SHARDS)], text=True)
    assert output.strip() == "set()"


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["tuned", "batched"])
def test_a_text_model_is_served_without_importing_torchvision(implementation):
    program = (
        "import sys; from omni.config import ServerConfig; from omni.server.model_server import ModelServer\n"
        "with ModelServer(ServerConfig(zmq='private', device='cpu', implementation=sys.argv[1])):\n"
        "    print([name for name in ('torchvision', 'av') if sys.modules.get(name)])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, implementation], text=True).strip() == "[]"
