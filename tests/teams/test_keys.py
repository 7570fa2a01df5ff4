"""The file of keys: what it may hold, its faults, and changes to it."""

import logging

import pytest

from omni import Client, Engine, LaunchError, ServerError
from omni.config import ServerConfig
from omni.transport.caller import Caller
from omni.transport.keys import Keyring
from tests.http.support import Http
from tests.servers import launch, wait_until
from tests.teams.support import Keys, key_of

SECRET = "sk-hunter2"
GOOD = f"- {{name: alice, key: {SECRET}}}\n"


def ring_of(path, text, **settings):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Keyring(ServerConfig(api_keys=str(path), **settings))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_is_read(tmp_path, encoding):
    text = f"""# the team
- name: José Silva
  key: {SECRET}
  deny: steer, capture
  may_use: [legal-*]
  weight: 2
  max_running:
  tokens_per_minute: 60_000
"""
    ring = ring_of(tmp_path / "keys.yaml", text.replace("\n", "\r\n").encode(encoding))
    rights = {"deny": ("capture", "steer"), "may_use": ("legal-*",), "weight": 2, "tokens_per_minute": 60_000}
    assert ring.find(SECRET.encode()) == Caller(name="José Silva", **rights)
    assert ring.find(b"") is ring.find(SECRET[:-1].encode()) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must be a list"),
        (f"alice: {SECRET}", "must be a list"),
        (f"- {SECRET}", "entry 1: it must have a `name` and a `key`"),
        (f"- {SECRET}: alice", "unknown field: the fields are"),
        (f"- {{name: a, key:{SECRET}}}", "unknown field"),
        (f"- {{name: a, key: {SECRET}, wieght: 2}}", "did you mean 'weight'"),
        (f"- {{name: a, key: {SECRET}, client: b}}", "unknown field"),
        (f"- name: a\n  key: *{SECRET}", "not valid YAML at line 2"),
        (f"- name: a\n  key: !{SECRET} x", "not valid YAML at line 2"),
        (f"- {{name: a, key: !!bool {SECRET}}}", "not valid YAML"),
        (f"- {{name: a, key: {SECRET}, key: b}}", "set each field once"),
        (f"- {{key: {SECRET}}}", "`name` must be"),
        ("- {name: a, key: 12345}", "Quote a number"),
        ("- {name: a, key: ''}", "`key` must be"),
        (f"- {{name: a, key: “{SECRET}”}}", "`key` must be"),
        (f"- {{name: {SECRET}, key: {SECRET}}}", "its name is its key"),
        (GOOD + "- {name: Alice, key: b}", "entry 2: an earlier entry has its name"),
        (GOOD + f"- {{name: bob, key: {SECRET}}}", "entry 2: an earlier entry has its key"),
        ("- {name: a, key: own}", "or --api-key does"),
        (f"- {{name: a, key: b, deny: [{SECRET}]}}", "`deny` has an unknown option"),
        ("- {name: a, key: b, weight: 0}", "weight"),
        ("- {name: a, key: b, weight: .nan}", "weight"),
        ("- {name: a, key: b, max_running: 0}", "max_running"),
        ("- {name: a, key: b, admin: 'no'}", "admin"),
        ("- {name: a, key: b, admin: true, may_use: []}", "leave `may_use` out"),
    ],
)
def test_a_faulty_file_is_refused_by_cause_and_never_quoted(tmp_path, text, cause):
    with pytest.raises(LaunchError, match=cause) as refusal:
        ring_of(tmp_path / "keys.yaml", text, api_key="own")
    assert "hunter" not in str(refusal.value)


def test_a_half_saved_faulty_or_missing_file_revokes_no_one(tmp_path, caplog):
    both = GOOD + "- {name: bob, key: b}"
    ring = ring_of(path := tmp_path / "keys.yaml", both)
    for text in GOOD, both, both, "", "", "", "- [", "- [":
        path.write_text(text)
        assert not ring.refresh()
    path.unlink()
    assert not (ring.refresh() or ring.refresh()) and ring.find(b"b").name == "bob"
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 3
    path.write_text("[]")
    assert [ring.refresh() for _ in range(3)] == [False, True, False]
    assert ring.find(b"b") is ring.find(b"") is None


def test_a_launched_server_follows_the_file_and_logs_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNI_API_KEY", key_of("alice"))  # which must not become an admin's once it is revoked
    keys, log = Keys(tmp_path), tmp_path / "access.jsonl"
    with launch("--backend", "fake", "--api-keys", keys.path, "--access-log", log) as server:

        def status(name):
            return Http(server.url, key_of(name)).send(f"/v1/models?api_key={key_of(name)}")[0]

        Client(server.address).close()
        assert (status("alice"), status("carol")) == (200, 401)
        keys.entries["carol"] = keys.entries.pop("alice")
        keys.save()
        wait_until(lambda: (status("alice"), status("carol")) == (401, 200))
        with pytest.raises(ServerError, match="API key"):
            wait_until(lambda: Client(server.address).close())
        server.terminate()
        written = server.stderr.read()
    assert "read 3 keys" in written and "secret-of" not in written + log.read_text()


def test_an_engine_with_named_keys_is_its_servers_admin(tmp_path):
    with Engine("fake", backend="fake", api_keys=Keys(tmp_path).path) as engine:
        with Client(engine.address, api_key=key_of("bob")) as bob:
            bob.generate("Hi", max_tokens=3, ignore_eos=True)
        assert engine.stats().generated_tokens == 3
        with pytest.raises(ServerError, match="API key"):
            Client(engine.address, api_key="")
