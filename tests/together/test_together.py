"""The first few of the sessions that `benchmarks together` runs at length."""

from collections import Counter

import pytest
from msgspec.structs import replace

from omni import Client, Steer
from tests.together.session import run_session

SEEDS = range(6)
MUST_TAKE_PLACE = {
    *("tuned", "batched", "plain", "floats", "int8", "int4", "steers", "clamps", "adapted requests"),
    *("accepted guesses", "cached tokens", "preemptions", "updates in mid-flight", "reloads in mid-flight"),
    *("flags", "ended by content_filter", "ended by length"),
}


def test_random_features_together_equal_hooks_and_peft(tmp_path):
    tally = sum((run_session(seed, tmp_path / str(seed)) for seed in SEEDS), Counter())
    assert tally.keys() >= MUST_TAKE_PLACE


def test_a_session_fails_if_steers_are_one_percent_too_strong(tmp_path, monkeypatch):
    def stream(client, prompt, steer, **options):
        stronger = [replace(each, scale=1.01 * each.scale) if isinstance(each, Steer) else each for each in steer]
        return honest(client, prompt, steer=stronger, **options)

    honest = Client.stream
    monkeypatch.setattr(Client, "stream", stream)
    with pytest.raises(AssertionError, match="is off by"):
        run_session(0, tmp_path)
