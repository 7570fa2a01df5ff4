"""Writes `data/` by running a release. The data changes only when a new release is pinned, never to pass a test.

git worktree add /tmp/release 4dfe2cf
PYTHONPATH=/tmp/release python tests/released/record.py

Then delete from `names.json` each name that the docs don't show. Only those that they show are promised.
"""

import base64
import json
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock
from urllib.request import urlopen

import conversations
import harvests
import surface
import yaml
import zmq
from conversations import DATA
from routes import status_of

import omni
from omni.cli import main
from omni.harvest.folder import Folder
from omni.testing import FakeServer

RELEASE = Path(omni.__file__).parent.parent
CORPUS = [
    {"text": "Café"},
    {"text": ""},
    {"text": [5, 6, 7], "loss_mask": [0, 1, 1]},
    {"text": [{"role": "user", "content": "Hi"}]},
]


def write(name, entries):
    """One entry a line, so that a new release's additions read well as a diff."""
    if isinstance(entries, dict):
        lines, (start, end) = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()], "{}"
    else:
        lines, (start, end) = list(map(json.dumps, entries)), "[]"
    (DATA / name).write_text(f"{start}\n" + ",\n".join(lines) + f"\n{end}\n")


def record_surface():
    write("names.json", surface.describe_names())
    write("keys.json", surface.describe_keys())
    write("commands.json", surface.describe_commands())
    write("configs.json", {path.name: yaml.safe_load(path.read_text()) for path in sorted(RELEASE.glob("configs/*"))})
    with FakeServer() as server, urlopen(f"{server.url}/openapi.json") as reply:
        paths = json.load(reply)["paths"]
        routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
        write("routes.json", {route: status_of(server, route) for route in routes})


def relay(address, server_address, events):
    """Passes messages on until the client's goodbye, and breaks the connection once."""
    while True:
        with zmq.Context() as context, context.socket(zmq.ROUTER) as front, context.socket(zmq.DEALER) as back:
            front.bind(address)
            back.connect(server_address)
            while True:
                if front in zmq.select([front, back], [], [])[0]:
                    sender, (route, *frames) = "client", front.recv_multipart()
                else:
                    sender, frames = "server", back.recv_multipart()
                body = conversations.read_body(frames)
                chunks = [(chunk["request_id"], chunk["seq"]) for chunk in body.get("chunks", ())]
                lost = (conversations.BROKEN_STREAM, 1) in chunks and not any(each["lost"] for each in events)
                encoded = [base64.b64encode(frame).decode() for frame in frames]
                events.append({"sender": sender, "type": body["type"], "lost": lost, "frames": encoded})
                if lost:
                    break
                back.send_multipart(frames) if sender == "client" else front.send_multipart([route, *frames])
                if body["type"] == "goodbye":
                    return


def record_conversation(name, converse, settings):
    events = []
    with omni.Engine("fake", **settings) as engine, tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/relay"
        thread = threading.Thread(target=relay, args=(address, engine.address, events), daemon=True)
        thread.start()
        with omni.Client(address) as client:
            converse(client, lambda: time.sleep(1))
        thread.join()
    write(f"{name}.frames.json", events)


def record_harvests():
    corpus = DATA / "corpus.jsonl"
    corpus.write_text("".join(json.dumps(row) + "\n" for row in CORPUS))
    commit = Folder.commit

    def commit_and_stop(*arguments):
        commit(*arguments)
        raise KeyboardInterrupt

    def run(name, flags):
        with suppress(SystemExit):
            main(["harvest", str(corpus), "--out", str(DATA / name), "--connect", engine.address, *flags])
        (DATA / name / ".lock").unlink()

    with omni.Engine("fake", **harvests.SERVER) as engine:
        for name, flags in harvests.FLAGS.items():
            run(name, flags)
            write(f"{name}.rows.json", harvests.describe_rows(omni.load_states(DATA / name)))
        with mock.patch.object(Folder, "commit", commit_and_stop):
            run("stopped", harvests.FLAGS[harvests.STOPPED])


if __name__ == "__main__":
    assert not DATA.is_relative_to(RELEASE), "put a checkout of the release on PYTHONPATH"
    shutil.rmtree(DATA, ignore_errors=True)
    DATA.mkdir()
    record_surface()
    for name, (converse, settings) in conversations.CONVERSATIONS.items():
        record_conversation(name, converse, settings)
    record_harvests()
