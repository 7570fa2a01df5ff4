import gc
import sys

import numpy as np
import pytest

from scheduling import Capture, StepResult
from scheduling.cache.snapshots import RecurrentConfig
from scheduling.core.running import SchedulerConfig
from scheduling.core.scheduler import Scheduler
from scheduling.delivery.chunks import ChunkBatch
from scheduling.delivery.outbox import Outbox
from scheduling.request import RequestState
from tests.scheduling.simulation import ROW_BYTES, Case, Consumer, Simulation

SYSTEM_PROMPT = [1, 2, 3, 4, 5] * 8


def config(**changes):
    defaults = {"max_num_seqs": 64, "max_num_batched_tokens": 32, "num_blocks": 1000, "num_state_blocks": 1000}
    return SchedulerConfig(block_size=4, **defaults | changes)


def case(prompt, max_tokens=1, layers=(0,), **capture):
    return Case(list(prompt), max_tokens, [Consumer(Capture(list(layers), **capture) if layers else None)])


def computed_by(simulation, *cases):
    before = simulation.scheduler.num_computed_tokens
    for each in cases:
        simulation.add(each)
    simulation.run()
    simulation.check_promise()
    return simulation.scheduler.num_computed_tokens - before


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("capture", [{}, {"pool": "mean"}, {"layers": ()}])
def test_requests_that_arrive_together_compute_their_shared_prefix_once(capture, overlap):
    cases = [case([*SYSTEM_PROMPT, index % 6, index // 6], **capture) for index in range(32)]
    assert computed_by(Simulation(config(), overlap=overlap), *cases) == len(SYSTEM_PROMPT) + 32 * 2


def test_a_step_reads_a_shared_prefix_from_the_cache_once(monkeypatch):
    simulation, num_read, next_step = Simulation(config()), [], Scheduler.next_step

    def counted(scheduler):
        step = next_step(scheduler)
        num_read.extend(
            tap.cache_rows.shape[1] for tap in (step.plan.taps if step else ()) if tap.cache_rows is not None
        )
        return step

    computed_by(simulation, case([*SYSTEM_PROMPT, 0]))
    monkeypatch.setattr(Scheduler, "next_step", counted)
    assert computed_by(simulation, *(case([*SYSTEM_PROMPT, index]) for index in range(5))) == 5
    assert num_read == [len(SYSTEM_PROMPT)]


@pytest.mark.parametrize(("indices", "num_rows"), [([0, 2], 2), ([1, 2], 4), ([0, 1, 2], 4), ([1], 2)])
def test_chunks_that_share_rows_still_do_once_taken(indices, num_rows):
    rows = np.arange(4.0).reshape(1, 4, 1)
    chunks = ChunkBatch([[]] * 3, [""] * 3, [[0, 1]] * 3, [0] * 3, [0, 2, 0], [rows])
    taken = chunks.take(indices)
    assert [taken.rows(place).tolist() for place in range(len(indices))] == [chunks.rows(i).tolist() for i in indices]
    assert taken.arrays[0].shape[1] == num_rows


def test_a_prefix_is_skipped_only_if_its_owed_rows_are_cached():
    simulation, prompt = Simulation(config()), [*SYSTEM_PROMPT, 1]
    assert computed_by(simulation, case(prompt)) == 41
    assert computed_by(simulation, case(prompt)) == 1
    assert computed_by(simulation, case(prompt, layers=[1])) == 41
    assert computed_by(simulation, case(prompt, layers=[1, 0])) == 1
    assert computed_by(simulation, case(prompt, layers=[2], positions="last_prompt")) == 1
    assert computed_by(simulation, case(prompt, layers=[2], positions=[21])) == 21


def test_without_a_state_cache_rows_are_computed_again_but_tokens_still_share():
    simulation, prompt = Simulation(config(num_state_blocks=0)), [*SYSTEM_PROMPT, 1]
    assert [computed_by(simulation, case(prompt, layers=layers)) for layers in ([0], [0], [])] == [41, 41, 1]


def with_snapshots(count):
    return config(recurrent=RecurrentConfig(bytes_per_request=10, bytes_per_token=0, snapshot_bytes=10 * count))


@pytest.mark.parametrize("overlap", [False, True])
def test_recurrent_requests_that_arrive_together_compute_their_shared_prefix_once(overlap):
    cases = [case([*SYSTEM_PROMPT, index % 6, index // 6, *[0] * 8]) for index in range(32)]
    assert computed_by(Simulation(with_snapshots(100), overlap=overlap), *cases) == len(SYSTEM_PROMPT) + 32 * 10


def test_a_recurrent_prompt_resumes_from_its_last_whole_block_or_from_where_an_earlier_one_left_its_prefix():
    simulation = Simulation(with_snapshots(100))
    endings = [[0] * 10, [0] * 10, [1] * 10, [2] * 10, [2] * 15]
    assert [computed_by(simulation, case(SYSTEM_PROMPT + ending)) for ending in endings] == [50, 2, 50, 10, 7]


@pytest.mark.parametrize(("count", "computed"), [(0, [9] * 6), (1, [9] * 6), (2, [9, 9, 1, 9, 1, 9])])
def test_snapshots_stay_within_their_budget_and_the_least_recently_used_goes(count, computed):
    simulation = Simulation(with_snapshots(count))
    assert [computed_by(simulation, case([token] * 9)) for token in (0, 1, 0, 2, 0, 1)] == computed


def test_a_stalled_request_holds_one_window_and_gives_up_its_slot():
    simulation = Simulation(config(max_num_seqs=1), window_bytes=5 * ROW_BYTES)
    stalled, other = simulation.add(case(SYSTEM_PROMPT, 8)), simulation.add(case(SYSTEM_PROMPT, 8))
    simulation.run(reading=other.consumers)
    assert other.request.finished
    assert stalled.consumers[0].positions == [0, 1, 2, 3, 4]
    assert simulation.scheduler.num_parked == 1
    assert simulation.scheduler.running.kv_blocks.num_free == 1000
    simulation.run()
    simulation.check_promise()


def test_running_requests_come_before_a_long_new_prompt():
    simulation = Simulation(config())
    decoding = simulation.add(case([1], 10))
    simulation.step()
    simulation.add(case([2] * 200))
    for count in range(2, 8):
        simulation.step()
        assert len(decoding.consumers[0].token_ids) == count


def test_an_encoder_runs_whole_prompts_and_shares_nothing():
    simulation = Simulation(config(causal=False), window_bytes=ROW_BYTES)
    cases = [case([1] * 20, 0) for _ in range(3)]
    assert computed_by(simulation, *cases) == 60
    assert [len(each.consumers[0].outputs) for each in cases] == [1, 1, 1]


def test_a_request_that_waits_for_input_yields_its_slot_and_goes_on_when_input_comes():
    scheduler = Scheduler(config(max_num_seqs=1), Outbox(1, 1).credit)
    first, second = (RequestState(name, [int(name)] * 9, 0, num_fed=3) for name in "12")

    def step():
        if (planned := scheduler.next_step()) is None:
            return []
        scheduler.complete(planned, StepResult())
        batch, names = planned.plan.batch, [request.request_id for request in planned.requests]
        return list(zip(names, batch.first_positions, batch.num_rows, batch.samples, strict=True))

    scheduler.add(first)
    assert [step(), step()] == [[("1", 0, 3, False)], []]
    scheduler.feed(first, 5)
    assert step() == [("1", 3, 2, False)]
    scheduler.add(second)
    assert [step(), step()] == [[("2", 0, 3, False)], []]
    scheduler.feed(first, 6)
    assert step() == [("1", 4, 2, False)]  # its first block was still cached


@pytest.mark.parametrize("overlap", [False, True])
def test_accepted_guesses_save_steps_and_a_stop_among_them_ends_the_reply_there(overlap):
    def steps_taken(max_guesses):
        simulation = Simulation(config(max_guesses=max_guesses), overlap=overlap)
        cases = [Case([index % 6, index // 6], 30, [Consumer(Capture([0]))], stops=True) for index in range(36)]
        computed_by(simulation, *cases)
        assert sum(len(each.consumers[0].token_ids) < 30 for each in cases) > 30
        return sum(len(each.consumers[0].outputs) for each in cases)

    assert steps_taken(4) < 0.8 * steps_taken(0)


def test_a_costly_request_gets_fewer_rows_a_step_and_a_neighbour_still_gets_its_token():
    simulation = Simulation(config())
    decoding = simulation.add(case([1], 10))
    simulation.step()
    costly = simulation.add(case([2] * 200))
    simulation.scheduler.table.row_cost[costly.request.slot] = 10
    simulation.step()
    assert (len(decoding.consumers[0].token_ids), costly.consumers[0].positions) == (2, [0, 1, 2])


def lines_run(action):
    count = 0

    def trace(frame, *_):
        nonlocal count
        count += "tests" not in frame.f_code.co_filename
        return trace

    previous = sys.gettrace()
    gc.disable()  # or the finalizers of other tests' garbage would count
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
        gc.enable()
    return count


def test_planning_a_step_runs_as_many_lines_for_64_requests_as_for_2():
    def planning(num_running):
        simulation = Simulation(config(max_num_batched_tokens=64))
        for _ in range(num_running):
            simulation.add(case([1], 100))
        simulation.step()
        return lines_run(simulation.scheduler.next_step)

    assert planning(64) == planning(2) > 100


@pytest.mark.parametrize("parked", [False, True])
def test_a_step_runs_as_many_lines_with_10000_waiting_as_with_1000(parked):
    def stepping(num_waiting):
        simulation = Simulation(config(max_num_seqs=8), window_bytes=1 if parked else 1 << 20)
        reading = [simulation.add(case([index % 6], 100)).consumers[0] for index in range(4)]
        for _ in range(num_waiting):
            waiting = simulation.add(case([1, 2], 100))
            if parked:
                simulation.outbox.put([waiting.consumers[0].channel], ChunkBatch.of_one({}))
        simulation.step()
        return lines_run(lambda: [(simulation.acknowledge(reading), simulation.step()) for _ in range(10)])

    assert stepping(10_000) == stepping(1_000) > 1_000
