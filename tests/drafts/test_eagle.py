"""Our EAGLE-3 against speculators' own, and the way from a harvest to a served draft."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from speculators.models.eagle3.data import shift_batch

from omni import LaunchError
from omni.checkpoint import Checkpoint
from omni.kernels import kernels_for
from omni.models import load_model
from omni.models.tuned.eagle import Eagle3
from omni.runner.drafts import Payoff
from tests.native.simulated_gpu import Rig
from tests.servers import ROOT, serve_in_thread
from tests.tiny_models import assert_rows_match, save_tiny_model

PROMPT = list(range(60, 90))


@torch.no_grad()
def speculators_logits(draft, reference, token_ids):
    """`[depth, position, tokens]`. At depth d, position p reads the model's layers at p, and the next d + 1 tokens."""
    states, ids, logits = reference.states(token_ids), torch.tensor(token_ids), []
    hidden = torch.cat([torch.from_numpy(states[layer]) for layer in draft.target_layer_ids], dim=1)
    sample = dict.fromkeys(("verifier_last_hidden_states", "loss_mask", "lengths"), ids)
    shifted = shift_batch(sample | {"input_ids": ids, "hidden_states": hidden, "position_ids": torch.arange(len(ids))})
    with draft.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0])):
        draft(
            shifted["hidden_states"][None], shifted["input_ids"][None], torch.zeros(1, len(ids) - 1, dtype=torch.long)
        )
    return torch.stack(logits)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"norm_before_residual": True, "fc_norm": True, "kept": range(259)},
        {"norm_before_fc": True, "norm_output": True, "layer_type": "qwen3", "num_layers": 2},
    ],
)
def test_the_served_drafts_logits_equal_speculators(settings, save_draft, tiny_llama, tiny_reference, monkeypatch):
    (draft, folder), calls, likeliest = save_draft(**settings), [], Eagle3.likeliest

    def noting(self, states):
        calls.append((self.logits(states)[0], likeliest(self, states)))
        return calls[-1][1]

    monkeypatch.setattr(Eagle3, "likeliest", noting)
    monkeypatch.setattr(Payoff, "num_worthwhile", lambda _, chances: (chances > 0) * 3)
    with serve_in_thread(model=str(tiny_llama), draft=str(folder), device="cpu", max_num_batched_tokens=13) as client:
        known = PROMPT + client.generate(PROMPT, max_tokens=12, ignore_eos=True).token_ids
    length = len(PROMPT) + 1
    for first in 0, 3, 6:  # three steps, each with a chain of three guesses
        guesses = [int(token_id) for _, token_id in calls[first : first + 3]]
        expected = speculators_logits(draft, tiny_reference, known[:length] + guesses)[:, length - 2]
        assert_rows_match(torch.stack([logits for logits, _ in calls[first : first + 3]]), expected)
        assert guesses == [list(settings.get("kept", range(0, 259, 2)))[index] for index in expected.argmax(dim=1)]
        length += 1 + next((at for at, guess in enumerate(guesses) if guess != known[length + at]), 3)


def test_a_draft_never_waits_for_the_device(save_draft, tiny_llama, tiny_reference, monkeypatch):
    rig, settings = Rig(monkeypatch), {"device": "cpu", "max_num_seqs": 1, "kv_cache_tokens": 256}
    monkeypatch.setattr(Payoff, "num_worthwhile", lambda _, chances: (chances > 0) * 3)
    with serve_in_thread(model=str(tiny_llama), draft=str(save_draft()[1]), **settings) as client:
        result = client.generate(PROMPT, max_tokens=8, ignore_eos=True)
    assert result.token_ids == tiny_reference.greedy(PROMPT, 8)
    assert len(rig.replayed[0][0].positions) == 4 and rig.kernels.num_captures == 0


@pytest.mark.slow
def test_a_draft_trained_on_a_harvest_is_served_and_guesses_right(tiny_llama, tiny, tmp_path):
    def run(*command):
        subprocess.run([sys.executable, *map(str, command)], check=True, cwd=tmp_path)

    run(ROOT / "examples/train_draft.py", "prompts", "prompts.jsonl", "--count", 2)
    run(
        "-m",
        "omni",
        "harvest",
        "prompts.jsonl",
        "--out",
        "states",
        "--format",
        "speculators",
        "--max-tokens",
        24,
        "--layers",
        "1,2,3,4",
        "--connect",
        tiny.address,
    )
    run(ROOT / "examples/train_draft.py", "train", "states", "draft", "--minutes", 0.1)
    chat = json.loads((tmp_path / "prompts.jsonl").read_text().splitlines()[0])["messages"]
    with serve_in_thread(model=str(tiny_llama), draft=str(tmp_path / "draft"), device="cpu") as client:
        assert client.generate(chat, max_tokens=24).token_ids == tiny.generate(chat, max_tokens=24).token_ids
        assert client.stats().accepted_tokens > 0


def test_drafts_that_cannot_work_are_refused_by_name(save_draft, tiny_llama, tmp_path):
    _, folder = save_draft()
    other = str(save_tiny_model("llama", tmp_path / "other", hidden_size=32))
    (tmp_path / "config.json").write_text('{"speculators_model_type": "dflash"}')
    for settings, words in [
        ({"model": other, "draft": str(folder)}, "of width 64"),
        ({"draft": str(tmp_path)}, "is dflash"),
        ({"draft": other}, "not in speculators' format"),
        ({"draft": "ngram", "implementation": "plain"}, "can't be rolled back"),
        ({"draft": "ngram", "overlap": True}, "--overlap"),
        ({"draft": "ngram", "backend": "sglang"}, "--draft applies to --backend native"),
        ({"draft_tokens": 3}, "give --draft too"),
    ]:
        with pytest.raises(LaunchError, match=words), serve_in_thread(**{"model": str(tiny_llama)} | settings):
            pass


def test_a_key_or_tensor_that_a_draft_would_pass_over_is_refused_by_name(save_draft, tiny_llama, tmp_path):
    _, folder = save_draft()
    saved, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    options = {"dummy": False, "trust_remote_code": False, "max_model_len": 64}
    target = load_model(Checkpoint.open(tiny_llama), kernels_for(torch.device("cpu"), torch.float32), **options)

    def load(keys, tensors):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        (tmp_path / "config.json").write_text(json.dumps(saved | keys))
        save_file(weights | tensors, tmp_path / "model.safetensors")
        return Eagle3(Checkpoint.open(tmp_path), target)

    as_published = {"has_no_defaults_at_init": False, "torch_dtype": "float32", "auto_map": {"": "eagle3.Config"}}
    as_published |= {"parallel_drafting": False, "mask_token_id": None}
    assert load(as_published, {"verifier_norm.weight": torch.ones(64)}).target_layers == [3, 0, 2]
    for keys, tensors, words in [
        ({"parallel_drafting": True}, {}, "sets parallel_drafting"),
        ({"target_hidden_size": 128}, {}, "target_hidden_size is 128"),
        ({"fc_norm": True, "norm_before_fc": True}, {}, "both fc_norm and norm_before_fc"),
        ({"transformer_layer_config": saved["transformer_layer_config"] | {"model_type": "mistral"}}, {}, "mistral"),
        ({}, {"input_norm.weight": torch.ones(192)}, "tensor input_norm.weight"),
        ({}, {"fc.bias": torch.ones(64)}, "tensor fc.bias"),
        ({}, {"d2t": weights["d2t"] + 1}, "d2t leads outside"),
    ]:
        with pytest.raises(LaunchError, match=words):
            load(keys, tensors)
