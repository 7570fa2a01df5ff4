"""Tenants share a server by weight, in the simulation."""

import random
from collections import Counter

import pytest

from scheduling.core.running import SchedulerConfig
from scheduling.tenants import Tenant
from tests.scheduling.simulation import VOCAB, Case, Consumer, Simulation
from tests.scheduling.test_scheduler import config, lines_run

FLOOD, OTHER, HEAVY = Tenant("flood"), Tenant("other"), Tenant("heavy", 3)


def add(simulation, tenant, length=4, max_tokens=40, **fields):
    salt = len(simulation.cases)  # so that none shares a prefix
    prompt = random.Random(salt).choices(range(VOCAB), k=length)
    return simulation.add(Case(prompt, max_tokens, [Consumer(None)], tenant=tenant, salt=salt, **fields))


def run(simulation, num_steps):
    for _ in range(num_steps):
        simulation.step()


def steps_to_first_token(simulation, case):
    for count in range(10_000):
        if case.consumers[0].token_ids:
            return count
        simulation.step()
    raise AssertionError("it starves")


def rows_by_tenant(simulation):
    """Of the requests that have begun to reply."""
    rows = Counter()
    for case in simulation.cases.values():
        if tokens := case.consumers[0].token_ids:
            rows[case.tenant] += len(case.prompt) + len(tokens) - 1
    return rows


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "limits",
    [{"max_num_seqs": 8}, {"max_num_seqs": 32}, {"num_blocks": 60}, {"max_num_batched_tokens": 16}],
    ids=["slots", "slots and budget", "blocks", "budget"],
)
def test_a_newcomer_waits_no_longer_beside_1000_waiting_than_beside_a_full_batch(limits, overlap):
    def wait(num_requests):
        simulation = Simulation(config(**limits), overlap=overlap)
        for _ in range(num_requests):
            add(simulation, FLOOD, max_tokens=200)
        run(simulation, 60)
        return steps_to_first_token(simulation, add(simulation, OTHER, length=24))

    assert wait(1064) <= wait(64) + 1 <= 9


def test_a_tenant_that_may_take_no_slot_does_not_hold_up_one_that_may():
    simulation = Simulation(config(max_num_seqs=8, num_blocks=10_000))
    for _ in range(8):
        add(simulation, Tenant("flood", 10), max_tokens=1500)
    run(simulation, 5)
    for index in range(50):
        add(simulation, Tenant(f"light {index}"))
    run(simulation, 5)
    assert steps_to_first_token(simulation, add(simulation, Tenant("other", 10))) == 1


def test_a_prompt_that_does_not_fit_is_overtaken_and_starts_no_later_for_it():
    def waits(is_overtaken):
        simulation = Simulation(config(num_blocks=100))
        add(simulation, FLOOD, length=170, max_tokens=120)
        run(simulation, 10)
        large = add(simulation, OTHER, length=240, max_tokens=1)
        run(simulation, 10)
        for _ in range(2 * is_overtaken):
            assert steps_to_first_token(simulation, add(simulation, HEAVY, max_tokens=390)) == 1
        started = []
        large.request.on_admitted = lambda: started.append(True)
        return 2 * is_overtaken + next(count for count in range(999) if simulation.step() and started)

    assert waits(True) <= waits(False) + 1


def test_a_newcomer_does_not_wait_for_the_end_of_a_long_prompt():
    simulation = Simulation(config())
    add(simulation, FLOOD, length=3000)
    run(simulation, 5)
    assert steps_to_first_token(simulation, add(simulation, OTHER, length=24)) <= 2


@pytest.mark.parametrize(
    ("limits", "light", "heavy"),
    [
        ({"max_num_seqs": 16}, (4, 40), (4, 40)),
        ({"max_num_seqs": 1}, (4, 8), (4, 8)),
        ({"max_num_seqs": 2}, (4, 8), (4, 8)),
        ({"max_num_seqs": 6}, (4, 60), (4, 10)),
        ({"max_num_seqs": 16}, (4, 2000), (4, 2000)),  # none ends, so only preemption can bring it about
        ({"num_blocks": 100}, (16, 24), (16, 24)),
        ({}, (200, 1), (20, 1)),
        ({"causal": False}, (30, 1), (7, 1)),
    ],
)
def test_weights_of_1_and_3_get_rows_in_that_ratio(limits, light, heavy):
    simulation = Simulation(config(**{"num_blocks": 10_000} | limits))
    for tenant, shape in (FLOOD, light), (HEAVY, heavy):
        for _ in range(3000 if shape[1] == 1 else 400):
            add(simulation, tenant, *shape)
        run(simulation, 20)
    before = rows_by_tenant(simulation)
    run(simulation, 600)
    gained = rows_by_tenant(simulation) - before
    assert gained[HEAVY] / gained[FLOOD] == pytest.approx(3, rel=0.1)


def test_busy_tenants_do_not_keep_displacing_each_other():
    simulation, rng = Simulation(config(max_num_seqs=14)), random.Random(0)
    for _ in range(400):
        for tenant in FLOOD, OTHER, HEAVY:
            add(simulation, tenant, max_tokens=rng.randint(5, 80))
    run(simulation, 1500)
    num_finished = sum(request.finished for request in simulation.cases)
    assert simulation.scheduler.running.num_preemptions < num_finished / 20


def test_having_had_the_server_alone_is_not_held_against_a_tenant():
    simulation = Simulation(config(max_num_seqs=8))
    for _ in range(600):
        add(simulation, FLOOD, max_tokens=10)
    run(simulation, 400)
    before = rows_by_tenant(simulation)
    for _ in range(200):
        add(simulation, OTHER, max_tokens=10)
    run(simulation, 200)
    gained = rows_by_tenant(simulation) - before
    assert gained[OTHER] / gained[FLOOD] == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("seed", range(12))
def test_nothing_starves_while_others_keep_the_server_overloaded(seed):
    """The rivals are heavier, or ever new. The patient's requests need most of the cache."""
    rng = random.Random(seed)
    limits = {"max_num_seqs": rng.choice([1, 2, 8]), "max_num_batched_tokens": rng.choice([4, 32])}
    simulation = Simulation(SchedulerConfig(block_size=4, num_blocks=20, **limits), overlap=seed % 2)
    patient, rivals = [], []
    for step in range(20_000):
        rivals = [each for each in rivals if not each.request.finished]
        while len(rivals) < 12:
            tenant = Tenant(f"new {len(simulation.cases)}") if seed % 3 else Tenant("rival", 10)
            rivals.append(add(simulation, tenant, rng.randint(1, 12), rng.randint(1, 12), priority=-5))
        if step == 30:
            patient = [add(simulation, OTHER, 40, 30, priority=5) for _ in range(3)]
        simulation.step()
        if patient and all(each.request.finished for each in patient):
            break
    else:
        raise AssertionError("it starves")
    simulation.run()
    simulation.check_promise()


def test_priority_orders_a_tenants_own_requests_and_no_one_elses():
    simulation, started = Simulation(config(max_num_seqs=1)), []
    cases = {priority: add(simulation, FLOOD, priority=priority) for priority in (0, 7, -900, -3)}
    cases["other"] = add(simulation, OTHER, priority=900)
    for name, case in cases.items():
        case.request.on_admitted = lambda name=name: started.append(name)
    simulation.run()
    assert started == [-900, "other", -3, 0, 7]


def test_a_shortage_of_blocks_preempts_the_least_urgent_request_of_the_tenant_that_holds_most():
    simulation = Simulation(config(num_blocks=24))
    urgent, idle, later = (add(simulation, FLOOD, priority=priority) for priority in (0, 1, 0))
    other = add(simulation, OTHER, priority=9)
    running = simulation.scheduler.running
    while not running.num_preemptions:
        simulation.step()
    assert [each.request in running for each in (urgent, idle, later, other)] == [True, False, True, True]


def test_a_step_runs_as_many_lines_with_1000_tenants_as_with_100():
    def count(num_tenants):
        simulation = Simulation(config(max_num_seqs=8))
        for index in range(1000):
            add(simulation, Tenant(str(index % num_tenants)))
        run(simulation, 5)
        return lines_run(simulation.scheduler.next_step)

    assert count(1000) == count(100)
