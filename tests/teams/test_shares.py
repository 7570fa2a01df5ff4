"""Weights and priorities on a real server, by the order of its tokens and not by the clock. SGLang runs these too."""

import random
from collections import Counter
from contextlib import ExitStack

import pytest

from omni import Capture, Client
from tests.servers import wait_until, wait_until_idle
from tests.teams.support import Keys, Team
from tests.tiny_models import assert_rows_match

NUM_SLOTS = 8


@pytest.fixture(scope="module")
def team(serve, tiny_llama, tmp_path_factory):
    keys = Keys(tmp_path_factory.mktemp("team"), heavy={"weight": 3})
    settings = {"allow_watch": True, "allow_load": True, "max_num_seqs": NUM_SLOTS}
    with serve(model=str(tiny_llama), device="cpu", **keys.settings, **settings) as own:
        yield Team(keys, own)


@pytest.fixture
def clients(team):
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(team.client(name))
    wait_until_idle(team.own)


def flood(client, name, count, max_tokens, **options):
    prompts = [random.choices(range(256), k=4) for _ in range(count)]
    own = {"max_tokens": max_tokens, "ignore_eos": True, **options}
    return [client.stream(prompt, request_id=f"{name}-{at}", **own) for at, prompt in enumerate(prompts)]


def name_of(chunk):
    return chunk.request_id.partition("-")[0]


def test_a_newcomer_takes_a_slot_from_a_flood_whose_rows_stay_right(team, clients, tiny_reference):
    before = team.own.stats().preemptions
    first = flood(alice := clients("alice"), "first", NUM_SLOTS, 600, capture=Capture([2]))
    rest = flood(alice, "rest", 200, 600)
    wait_until(lambda: team.own.stats().running == NUM_SLOTS)
    assert len(clients("bob").generate([1, 2, 3], max_tokens=2, ignore_eos=True).token_ids) == 2
    assert alice.stats().generated_tokens == 0  # none of hers has ended
    for stream in rest:
        stream.close()
    for chunks in map(list, first):
        token_ids = chunks[0].prompt_token_ids + [each for chunk in chunks for each in chunk.token_ids]
        assert [each for chunk in chunks for each in chunk.positions.tolist()] == list(range(603))
        assert_rows_match(chunks[-1].hidden[2][-1], tiny_reference.states(token_ids[:-1])[2][-1])
    assert team.own.stats().preemptions > before


def test_two_busy_keys_get_tokens_in_the_ratio_of_their_weights(team, clients):
    with clients("boss").watch(None, lossless=True) as watch:
        team.own.pause("keep")
        streams = [flood(clients(name), name, 250, 12) for name in ("alice", "heavy")]
        wait_until(lambda: team.own.stats().waiting == 500)
        team.own.resume()
        tokens = Counter()
        while tokens["heavy"] < 2400:
            chunk = next(watch)
            tokens[name_of(chunk)] += len(chunk.token_ids)
    assert tokens["heavy"] / tokens["alice"] == pytest.approx(3, rel=0.1) and streams


def test_priority_puts_a_request_ahead_of_its_keys_queue(team, clients):
    with clients("boss").watch(None, lossless=True) as watch:
        team.own.pause("keep")
        streams = flood(alice := clients("alice"), "plain", 100, 12) + flood(alice, "urgent", 1, 12, priority=-1)
        wait_until(lambda: team.own.stats().waiting == len(streams))
        team.own.resume()
        order = (name_of(chunk) for chunk in watch if chunk.prompt_token_ids)
        assert "urgent" in [next(order) for _ in range(NUM_SLOTS)]


def test_a_prefix_is_its_keys_own(team, clients):
    prompt, hits = random.choices(range(256), k=60), []
    for name in "alice", "alice", "bob":
        before = team.own.stats().computed_tokens
        clients(name).generate(prompt, max_tokens=1)
        hits.append(team.own.stats().computed_tokens - before < 60)
    assert hits == [False, True, False]


def test_without_keys_clients_take_turns(serve, tiny_llama):
    with serve(model=str(tiny_llama), device="cpu", max_num_seqs=2) as one, Client(one.address) as other:
        streams = flood(one, "flood", 199, 300)
        wait_until(lambda: one.stats().running == 2)
        other.generate([1], max_tokens=1)
        assert one.stats().waiting > len(streams) - 10
