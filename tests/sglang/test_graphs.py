"""Reads and steers inside SGLang's decode graphs, under a stand-in whose replays run none of the plugin's Python."""

import numpy as np
import pytest

from omni import Capture, Steer, programs
from tests.e2e.test_sites import PROMPTS, assert_like_hooks, named_sites
from tests.e2e.test_steering import STEERS, assert_steered_like_transformers
from tests.model_types import load_reference

REPLY = {"max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def graphed(serve, tiny_llama, tmp_path_factory):
    log = tmp_path_factory.mktemp("graphs") / "replays"
    with serve(model=str(tiny_llama), prepare=("tests.sglang.recorded_graphs:install", str(log))) as client:
        client.log = log
        yield client


def num_replays(client, run):
    client.log.write_text("")
    run()
    return len(client.log.read_text().split())


def test_every_site_is_read_and_a_head_is_ablated_in_a_replay(graphed, tiny_llama):
    def ablate(rows):
        rows[:, 48:] = 0
        return rows

    def run():
        steers = [Steer("z.1", np.zeros(16), mode="replace", heads=[3]), Steer("mlp_out.2", np.ones(64))]
        result = graphed.generate(PROMPTS[0], steer=steers, capture=Capture(named_sites(graphed)), **REPLY)
        assert_like_hooks(result, load_reference(tiny_llama), {"z.1": ablate, "mlp_out.2": lambda rows: rows + 1})

    assert num_replays(graphed, run) == REPLY["max_tokens"] - 1


def test_each_request_of_a_replay_has_its_own_steers(graphed, tiny_reference):
    assert num_replays(graphed, lambda: assert_steered_like_transformers(graphed, tiny_reference, STEERS[:8])) >= 6


def test_a_program_that_edits_makes_its_steps_eager_and_one_that_reads_does_not(graphed):
    def run(program, site):
        return lambda: graphed.generate(PROMPTS[0], program=program, capture=Capture(site), **REPLY)

    assert num_replays(graphed, run(programs.cap(2, np.ones(64), high=0), 3)) == 0
    assert num_replays(graphed, run(None, "logits")) == REPLY["max_tokens"] - 1
