"""Keys stay apart on the routes that need a model that hears, speaks or judges."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from omni.http.core.voices import VoicesByKey
from tests.encoder_types import save_tiny_classifier
from tests.media.files import audio_file
from tests.media.speech import RATE, said
from tests.servers import serve_in_thread, wait_until, wait_until_idle
from tests.speech.checkpoints import change_settings, save_pocket_tts
from tests.speech.reference import Recording
from tests.teams.support import Keys, key_of, team_of
from tests.teams.test_isolation import JUDGING, cached_by

pytestmark = pytest.mark.slow


def team_for(model, folder, **http_settings):
    keys = Keys(folder, **{"José/..": {"key": "secret-of-jose"}})
    server = serve_in_thread(model=str(model), device="cpu", allow_load=True, kv_cache_tokens=4096, **keys.settings)
    return team_of(keys, server, **http_settings)


def ask(team, name, path, method="POST", **content):
    return httpx.request(
        method, team.url + path, headers={"Authorization": f"Bearer {key_of(name)}"}, timeout=60, **content
    )


def check_cache_is_alices(team, path, **content):
    def cached_for(name):
        return cached_by(team, lambda: ask(team, name, path, **content).raise_for_status())

    assert [cached_for(name) > 0 for name in ("alice", "alice", "bob")] == [False, True, False]


def check_revoking_ends(team, requests):
    team.own.pause("keep")
    with ThreadPoolExecutor(len(requests)) as threads:
        replies = [threads.submit(ask, team, "bob", path, **content) for path, content in requests.items()]
        wait_until(lambda: team.own.stats().waiting == len(requests))
        team.revoke("bob")
        assert [reply.result().status_code for reply in replies] == [401] * len(requests)
    team.own.resume()
    wait_until_idle(team.own)


def test_a_recording_is_cached_for_its_own_key(tmp_path):
    forms = {
        f"/v1/audio/{path}": {"files": {"file": audio_file(said(f"These are some {path}."), RATE)}}
        for path in ("transcriptions", "translations")
    }
    with team_for("openai/whisper-tiny", tmp_path) as team:
        for path, form in forms.items():
            check_cache_is_alices(team, path, **form)
        check_revoking_ends(team, forms)


def test_a_voice_is_its_own_keys_also_after_a_restart(tmp_path):
    save_pocket_tts(model := tmp_path / "model")
    change_settings(model, do_sample=False, eos_threshold=-100)
    sample = Recording.of_noise(0, 48_000).options["ref_audio"]
    form = {"files": {"audio_sample": sample}, "data": {"name": "mine", "consent": "yes"}}
    with team_for(model, tmp_path, voices_dir=str(tmp_path / "voices")) as team:
        for name in "alice", "jose":
            ask(team, name, "/v1/audio/voices", **form).raise_for_status()
        for name in "bob", "boss":
            assert ask(team, name, "/v1/audio/voices", "GET").json()["uploaded_voices"] == []
            assert ask(team, name, "/v1/audio/speech", json={"input": "Hi", "voice": "mine"}).status_code == 400
            assert ask(team, name, "/v1/audio/voices/mine", "DELETE").status_code == 404
        assert "warning" not in ask(team, "bob", "/v1/audio/voices", **form).json()
        check_cache_is_alices(team, "/v1/audio/speech", json={"input": "It rained all week.", "voice": "mine"})
        check_revoking_ends(team, {"/v1/audio/speech": {"json": {"input": "Hi", "voice": "alloy"}}})
    stored = VoicesByKey(str(tmp_path / "voices"))
    assert [list(stored.of(name).uploaded) for name in ("alice", "José/..", "boss", "")] == [["mine"], ["mine"], [], []]


def test_what_a_reward_model_judges_is_cached_for_its_own_key(tmp_path):
    model = save_tiny_classifier("llama", tmp_path / "model", num_labels=1)
    bodies = {
        path: {"json": body(f"{path} is asked about a text that fills some pages")} for path, body in JUDGING.items()
    }
    with team_for(model, tmp_path) as team:
        for path, body in bodies.items():
            check_cache_is_alices(team, path, **body)
        check_revoking_ends(team, bodies)
