"""The native backend's own sessions of random features together, on one rank and on two."""

from collections import Counter

from tests.together.session import run_session

MUST_TAKE_PLACE = {
    *("sglang", "steers", "clamps", "adapted requests", "cached tokens", "preemptions"),
    *("updates in mid-flight", "reloads in mid-flight", "flags", "ended by content_filter", "ended by length"),
}


def test_random_features_together_equal_hooks_and_peft(serve, tmp_path):
    sessions = (run_session(seed, tmp_path / str(seed), serve=serve, backend="sglang") for seed in range(3))
    assert sum(sessions, Counter()).keys() >= MUST_TAKE_PLACE
