"""A runner needs nothing but plans, and what it is told when each request begins and ends."""

import numpy as np
import pytest

from omni import Capture, Clamp, Features, Lora, Steer
from omni.backends import native
from omni.config import ServerConfig
from omni.program.computation import ComputationTable
from omni.runner.runner import ModelRunner
from omni.transport import framing
from scheduling.plan import Plan
from tests.servers import context_for, serve_in_thread
from tests.weights.test_adapters import save_adapter

CRAMPED = {
    "device": "cpu",
    "max_num_seqs": 4,
    "max_num_batched_tokens": 24,
    "kv_cache_tokens": 160,
    "max_model_len": 96,
}


def record(monkeypatch):
    """Gives the list of the runner's calls. A plan is kept as bytes, and a step as its plan's number."""
    calls = []

    def noting(name, describe, owner=ModelRunner):
        method = getattr(owner, name)

        def call(runner, *arguments):
            result = method(runner, *arguments)
            calls.append((name, *describe(*arguments, result)))
            return result

        monkeypatch.setattr(owner, name, call)

    noting("add", lambda slot, computation, _: (slot, computation), ComputationTable)
    noting("remove", lambda slot, _: (slot,), ComputationTable)
    noting("launch", lambda plan, _: (framing.encode(plan),))
    noting("sample", lambda step, _: (step.plan.step,))
    noting("collect", lambda step, result: (step.plan.step, result))
    noting("offer_guesses", lambda step, result, _: (step.plan.step, result))
    return calls


@pytest.mark.parametrize("settings", [{"overlap": True}, {"draft": "ngram"}, {"implementation": "plain"}], ids=str)
def test_recorded_plans_give_the_same_tokens_and_rows_on_a_fresh_runner(tiny_llama, tmp_path, monkeypatch, settings):
    settings, rng = {"model": str(tiny_llama), "allow_load": True, **CRAMPED, **settings}, np.random.default_rng(0)
    adapter = Lora.from_peft(save_adapter(tiny_llama, tmp_path, r=2, target_modules=["v_proj"]))
    options = [
        {"capture": Capture([1, "mlp_act.2", "final"]), "prompt_logprobs": 1},
        {"capture": Capture([2], pool="mean"), "temperature": 1, "repetition_penalty": 1.3, "logprobs": 2},
        {"capture": Capture([3], lens=2), "steer": Steer(1, rng.normal(size=64), positions="generated")},
        {"capture": Capture([2], features="sae"), "steer": Clamp(1, "sae", {3: 2.0})},
        {"capture": Capture([1]), "lora": "adapter"},
    ]
    with serve_in_thread(**settings) as client, monkeypatch.context() as patches:
        client.load("adapter", adapter)
        client.load("sae", Features(rng.normal(size=(64, 40)), decoder=rng.normal(size=(40, 64))))
        calls = record(patches)
        list(client.map([{"prompt": [5, 6, 7, 8] * 9} | each for each in options * 2], max_tokens=30, ignore_eos=True))
        stats = client.stats()
    assert stats.preemptions and stats.cached_tokens and stats.accepted_tokens >= ("draft" in settings)

    runner, steps, num_tokens = native.load(context_for(ServerConfig(**settings)))._runner, {}, 0
    own_adapter = runner.load_adapter(adapter)
    for name, *arguments in calls:
        if name == "add":
            arguments[1].adapter = arguments[1].adapter and own_adapter
        if name == "launch":
            plan = framing.decode(*arguments, Plan)
            steps[plan.step] = runner.launch(plan)
        elif name == "collect":
            result, recorded = runner.collect(steps[arguments[0]]), arguments[1]
            for field in result.__struct_fields__:
                np.testing.assert_equal(getattr(result, field), getattr(recorded, field))
            num_tokens += len(result.token_ids)
        elif name in ("add", "remove"):
            getattr(runner.computations, name)(*arguments)
        else:
            getattr(runner, name)(steps[arguments[0]], *arguments[1:])
    assert num_tokens >= 30 * 2 * len(options) and not any(runner.computations.members)
