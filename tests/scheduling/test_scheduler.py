import sys

import pytest

from scheduling import Capture, StepResult
from scheduling.reader import Reader
from scheduling.request import Request
from scheduling.sampling import Sampling
from scheduling.scheduler import Budgets, Scheduler
from tests.scheduling.simulation import ROW_BYTES, Case, Consumer, Simulation

SYSTEM_PROMPT = [1, 2, 3, 4, 5] * 8


def budgets(**changes):
    defaults = {"max_num_seqs": 64, "max_num_batched_tokens": 32, "num_blocks": 1000, "state_cache_bytes": 1 << 20}
    return Budgets(block_size=4, **defaults | changes)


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
    assert computed_by(Simulation(budgets(), overlap=overlap), *cases) == len(SYSTEM_PROMPT) + 32 * 2


def test_a_prefix_is_skipped_only_if_its_owed_rows_are_cached():
    simulation, prompt = Simulation(budgets()), [*SYSTEM_PROMPT, 1]
    assert computed_by(simulation, case(prompt)) == 41
    assert computed_by(simulation, case(prompt)) == 1
    assert computed_by(simulation, case(prompt, layers=[1])) == 41
    assert computed_by(simulation, case(prompt, layers=[1, 0])) == 1
    assert computed_by(simulation, case(prompt, layers=[2], positions="last_prompt")) == 1
    assert computed_by(simulation, case(prompt, layers=[2], positions=[21])) == 21


def test_without_a_state_cache_rows_are_computed_again_but_tokens_still_share():
    simulation, prompt = Simulation(budgets(state_cache_bytes=0)), [*SYSTEM_PROMPT, 1]
    assert [computed_by(simulation, case(prompt, layers=layers)) for layers in ([0], [0], [])] == [41, 41, 1]


def test_a_stalled_request_holds_one_window_and_gives_up_its_slot():
    simulation = Simulation(budgets(max_num_seqs=1), window_bytes=5 * ROW_BYTES)
    stalled, other = simulation.add(case(SYSTEM_PROMPT, 8)), simulation.add(case(SYSTEM_PROMPT, 8))
    simulation.run(reading=other.consumers)
    assert other.request.finished
    assert stalled.consumers[0].positions == [0, 1, 2, 3, 4]
    assert simulation.scheduler.num_parked == 1
    assert simulation.scheduler.blocks.num_free == 1000
    simulation.run()
    simulation.check_promise()


def test_running_requests_come_before_a_long_new_prompt():
    simulation = Simulation(budgets())
    decoding = simulation.add(case([1], 10))
    simulation.step()
    simulation.add(case([2] * 200))
    for count in range(2, 8):
        simulation.step()
        assert len(decoding.consumers[0].token_ids) == count


def test_an_encoder_runs_whole_prompts_and_shares_nothing():
    simulation = Simulation(budgets(causal=False), window_bytes=ROW_BYTES)
    cases = [case([1] * 20, 0) for _ in range(3)]
    assert computed_by(simulation, *cases) == 60
    assert [len(each.consumers[0].outputs) for each in cases] == [1, 1, 1]


def test_a_request_that_waits_for_input_yields_its_slot_and_goes_on_when_input_comes():
    scheduler = Scheduler(budgets(max_num_seqs=1))
    first, second = (Request(name, [int(name)] * 3, Sampling(), [Reader()], open_ended=True) for name in "12")

    def step():
        plan = scheduler.next_plan()
        scheduler.complete(plan, StepResult())
        return [(span.request_id, span.first_position, span.num_rows, span.samples) for span in plan.batch.spans]

    scheduler.add(first)
    assert [step(), step()] == [[("1", 0, 3, False)], []]
    scheduler.extend(first, [1, 1])
    assert step() == [("1", 3, 2, False)]
    scheduler.add(second)
    assert [step(), step()] == [[("2", 0, 3, False)], []]
    scheduler.extend(first, [1])
    assert step() == [("1", 4, 2, False)]  # its first block was still cached


@pytest.mark.parametrize("parked", [False, True])
def test_a_step_runs_as_many_lines_with_10000_waiting_as_with_1000(parked):
    def lines_run(num_waiting):
        simulation = Simulation(budgets(max_num_seqs=8), window_bytes=1 if parked else 1 << 20)
        reading = [simulation.add(case([index % 6], 100)).consumers[0] for index in range(4)]
        for _ in range(num_waiting):
            waiting = simulation.add(case([1, 2], 100))
            if parked:
                waiting.consumers[0].channel.put(None, 1)
        simulation.step()
        count = 0

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(10):
                simulation.acknowledge(reading)
                simulation.step()
        finally:
            sys.settrace(previous)
        return count

    assert lines_run(10_000) == lines_run(1_000) > 1_000
