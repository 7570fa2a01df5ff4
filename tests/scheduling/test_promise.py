"""Random schedules: each position arrives exactly once, in order, and everything comes back."""

import random

import numpy as np
import pytest

from scheduling import Capture
from scheduling.cache.snapshots import RecurrentConfig
from scheduling.core.running import SchedulerConfig
from scheduling.tenants import Tenant
from tests.scheduling.simulation import ROW_BYTES, VOCAB, WIDE_SITE, Case, Consumer, Simulation

LONGEST = 48
TENANTS = [Tenant("a"), Tenant("b", 3), Tenant("c", 0.5)]


def random_capture(rng, is_own):
    if rng.random() < 0.15:
        return None
    listed = [rng.randrange(-10, LONGEST) for _ in range(rng.randrange(8))]
    layers = rng.sample([0, 1, 2, WIDE_SITE], rng.randint(1, 3))
    return Capture(
        layers=layers,
        positions=rng.choice(["all", "all", "all", "prompt", "generated", "last_prompt", listed]),
        include_last=is_own and rng.random() < 0.3,
        pool="mean" if rng.random() < 0.15 else None,
        project=np.array([[1.0], [2.0]]) if rng.random() < 0.25 and WIDE_SITE not in layers else None,
    )


def random_case(rng, stems):
    stem = rng.choice(stems)
    watchers = [Consumer(random_capture(rng, False), rng.random() < 0.5) for _ in range(rng.choice([0, 0, 1, 2]))]
    return Case(
        prompt=stem[: rng.choice([len(stem), rng.randint(1, len(stem))])]
        + rng.choices(range(VOCAB), k=rng.randrange(5)),
        max_tokens=rng.choice([0, 1, 2, 8, 16]),
        consumers=[Consumer(random_capture(rng, True)), *watchers],
        stops=rng.random() < 0.4,
        scores_prompt=rng.random() < 0.15,
        salt=rng.choice([0, 0, 0, 7]),
        is_monitored=rng.random() < 0.25,
    )


def run_schedule(seed, overlap):
    rng = random.Random(seed)
    block_size = rng.choice([1, 2, 4, 8])
    recurrent = RecurrentConfig(10, rng.choice([0, 1]), rng.choice([0, 25, 70, 1000])) if rng.random() < 0.35 else None
    config = SchedulerConfig(
        max_num_seqs=rng.randint(1, 8),
        max_num_batched_tokens=rng.choice([1, 3, 8, 32, 100]),
        num_blocks=LONGEST // block_size * rng.choice([1, 1, 2, 10]),
        block_size=block_size,
        num_state_blocks=rng.choice([0, 24 // block_size, 1000]),
        recurrent=recurrent,
        max_run_rows=rng.choice([0, 0, 7]),
        max_guesses=0 if recurrent else rng.choice([0, 1, 3, 7]),
    )
    window = rng.choice([1, 5 * ROW_BYTES, 1000, 1 << 20])
    simulation = Simulation(config, window, rng.choice([5000, 1 << 30]), overlap, seed)
    stems = [rng.choices(range(VOCAB), k=rng.randint(1, 28)) for _ in range(3)]
    diligence, cases = {}, []
    for _ in range(rng.randint(10, 70)):
        while rng.random() < 0.2:
            case = random_case(rng, stems)
            case.tenant, case.priority = TENANTS[len(cases) % (1 + seed % 3)], len(case.prompt) % 3
            case.runs = [
                run for run in (range(2, 9), range(13, 18)) if config.max_run_rows and run.stop <= len(case.prompt)
            ]
            if config.max_run_rows and not recurrent and seed % 2 and len(case.prompt) > 8:
                case.origin, case.runs = 8, [range(8)]
            cases.append(simulation.add(case))
            # A chat's next turn begins with the last reply, and so reads the blocks that its guesses were written to.
            stems[rng.randrange(1, 3)] = (cases[-1].prompt + cases[-1].expected()[0] * (rng.random() < 0.5))[:28]
            diligence |= {consumer.reader: rng.choice([0, 0.1, 1, 1, 1]) for consumer in cases[-1].consumers}
        if cases and rng.random() < 0.03:
            simulation.end(rng.choice(cases).request, "abort")
        simulation.failing |= rng.random() < 0.005
        consumers = [consumer for case in cases for consumer in case.consumers]
        simulation.acknowledge(each for each in consumers if rng.random() < diligence[each.reader])
        simulation.step()

    # Those who read must finish while the others are still stalled.
    reading = [each for case in cases for each in case.consumers if diligence[each.reader]]
    simulation.run(reading)
    for case in cases:
        if all(diligence[each.reader] or not each.lossless for each in case.consumers):
            assert case.request.finished
    simulation.run()
    simulation.check_promise()
    return simulation


@pytest.mark.parametrize("overlap", [False, True])
def test_random_schedules_keep_the_promise(overlap):
    preemptions = cached_tokens = dropped = accepted = rejected = restored = flagged = 0
    for seed in range(275):
        try:
            simulation = run_schedule(seed, overlap)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        preemptions += simulation.scheduler.running.num_preemptions
        cached_tokens += simulation.scheduler.running.num_cached_tokens
        accepted, rejected = accepted + simulation.num_accepted, rejected + simulation.num_rejected
        restored += simulation.num_restored
        flagged += sum(len(case.flags) for case in simulation.cases.values())
        consumers = [consumer for case in simulation.cases.values() for consumer in case.consumers]
        dropped += sum(output.details.get("dropped", 0) for consumer in consumers for output in consumer.outputs)
    assert min(preemptions, cached_tokens, dropped, accepted, rejected) > 300 and min(restored, flagged) > 100
