"""What goes wrong for one request, on one rank or on all, leaves the others running."""

import numpy as np
import pytest

from omni import Capture, Client, OmniError, Program, RequestError
from tests.servers import wait_until
from tests.sglang.servers import assert_states, prompt_of, serve_on_sglang


def fail_the_first_readout():
    from omni.program.store import StateCache

    read = StateCache.read

    def fail(*_):
        StateCache.read = read
        raise RuntimeError("out of memory")

    StateCache.read = fail


def test_a_readout_that_fails_on_the_first_rank_leaves_the_ranks_caches_alike(tiny_llama, tiny_reference):
    with serve_on_sglang(["tests.sglang.test_isolation:fail_the_first_readout"], model=str(tiny_llama), tp=2) as client:
        with pytest.raises(OmniError, match="out of memory"):
            client.generate(prompt_of(50, 0), max_tokens=1, capture=Capture([1]))
        assert_states(client.generate(prompt_of(50, 0), max_tokens=1, capture=Capture([1])), tiny_reference, range(50))


def pass_the_first_layer_by():
    from omni.backends.sglang.ranks.points import Visits
    from omni.program.executor import Executor

    visit = Visits._visit

    def visit_others(visits, site, *others):
        return None if site == "layer.1" and isinstance(visits.visitor, Executor) else visit(visits, site, *others)

    Visits._visit = visit_others


def test_an_edit_whose_source_the_step_passes_by_fails_only_its_request(tiny_llama):
    def carry(sites):
        sites[3] = sites[3] + sites[1]

    with serve_on_sglang(["tests.sglang.test_isolation:pass_the_first_layer_by"], model=str(tiny_llama)) as client:
        with pytest.raises(OmniError, match="never reached the site"):
            client.generate(prompt_of(20, 0), max_tokens=2, program=Program(carry))
        assert len(client.generate(prompt_of(20, 0), max_tokens=2, ignore_eos=True).token_ids) == 2


@pytest.fixture(scope="module")
def cramped(tiny_llama):
    with serve_on_sglang(model=str(tiny_llama), max_buffered_mb=2, allow_load=True, allow_watch=True) as client:
        yield client


def test_a_pooled_capture_that_would_fill_a_step_is_refused(cramped):
    capture = Capture(list(cramped.info().sites), pool="mean")
    assert cramped.generate(prompt_of(20, 0), max_tokens=0, capture=capture).hidden
    with pytest.raises(RequestError, match="in one of SGLang's steps, and the limit is --max-buffered-mb"):
        cramped.generate(prompt_of(400, 0), max_tokens=0, capture=capture)
    with pytest.raises(RequestError, match="in one of SGLang's steps"):
        cramped.watch(capture, lossless=False)


def test_an_unread_request_does_not_hold_an_update_back_for_ever(cramped):
    asked = {"max_tokens": 0, "capture": Capture("all")}  # 0.6 MB, of a client's 1 MB
    with Client(cramped.address, timeout=30) as idle, idle.stream(prompt_of(480, 0), **asked):
        wait_until(lambda: cramped.stats().buffered_bytes > 600_000)
        parked = idle.stream(prompt_of(480, 1), **asked)
        wait_until(lambda: cramped.stats().parked)
        cramped.update_weights({"model.norm.weight": np.ones(64, np.float32)})
        assert cramped.generate([1, 2], max_tokens=1).token_ids
        with pytest.raises(OmniError, match="it waited unread"):
            list(parked)
