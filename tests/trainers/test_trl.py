"""TRL's own trainer and clients, and vLLM's own models of its messages, against a launched server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import SMOLLM
from tests.servers import ROOT, launch
from tests.test_docs import python_blocks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# Apart from the other packages, some of which would import it if they found it. `make test-slow` installs it.
VLLM = Path(sys.prefix, "vllm")
SEQUENCE = [504, 3575, 282, 4649, 314, 7042, 30]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What one process saw, which ran the guide and then `trl_clients.py`. Its imports take half a minute."""
    folder = tmp_path_factory.mktemp("trl")
    (folder / "runs").mkdir()
    flags = ["--allow-load", "--load-dir", folder / "runs", "--logprobs-mode", "processed", "--return-sampling-mask"]
    with launch("--model", SMOLLM, *flags) as server:
        text, direction, probe = python_blocks("docs/guides/reinforcement.md")
        script = "logs = []\n" + "logs.append(trainer.state.log_history[:-1])\n".join([text, direction + probe, ""])
        script = script.replace("http://127.0.0.1:8000", server.url).replace("tcp://127.0.0.1:5555", server.address)
        script += f"from tests.trainers.trl_clients import report\nreport({server.url!r}, {SEQUENCE}, logs)\n"
        paths = {"PYTHONPATH": f"{ROOT}{os.pathsep}{VLLM}"}
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=folder, env=os.environ | paths, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.parametrize("run", [0, 1], ids=["the text's reward", "the probe's reward"])
def test_the_guides_reward_rises_on_logprobs_that_equal_the_trainers(seen, run):
    log = seen["logs"][run]
    rewards = [step["reward"] for step in log]
    assert len(rewards) == 8 and np.mean(rewards[-3:]) > np.mean(rewards[:2]) + log[0]["reward_std"] / 2
    assert max(step["sampling/sampling_logp_difference/max"] for step in log) < 1e-4


def test_the_teacher_client_gets_transformers_top_tokens(seen, smollm_reference):
    expected = smollm_reference.logprobs(SEQUENCE)[2:-1]
    top = np.argsort(-expected)[:, :5]
    assert seen["teacher"]["logprob_token_ids"] == [top.tolist()]
    np.testing.assert_allclose(seen["teacher"]["logprobs"][0], np.take_along_axis(expected, top, 1), atol=1e-4)
    np.testing.assert_allclose(
        np.ravel(seen["teacher"]["actual_logprobs"]), expected[range(4), SEQUENCE[3:]], atol=1e-4
    )


def test_the_client_gets_each_tokens_candidates_and_its_logprob_among_them(seen, smollm_reference):
    rollout = seen["masked"]
    assert len(rollout["completion_ids"]) == 2
    for token_ids, masks, logprobs in zip(
        rollout["completion_ids"], rollout["sampling_mask"], rollout["logprobs"], strict=True
    ):
        scaled = smollm_reference.logprobs(SEQUENCE + token_ids)[len(SEQUENCE) - 1 : -1] / 0.8
        assert masks == np.sort(np.argsort(-scaled)[:, :4]).tolist()
        totals = np.logaddexp.reduce(np.take_along_axis(scaled, np.array(masks), 1), axis=1)
        np.testing.assert_allclose(np.ravel(logprobs), scaled[range(len(token_ids)), token_ids] - totals, atol=1e-4)


def test_the_clients_read_the_servers_settings_and_pause_it(seen):
    assert seen["settings"] == [1, "torch.float32", 8192] and seen["paused"] == [True, False]


def test_vllms_own_request_is_taken_and_its_own_models_read_the_reply(seen):
    assert seen["chat"]["completion_ids"] and seen["vllm"]["whole"] == seen["vllm"]["streamed"] != []
