import json
import urllib.request
from pathlib import Path

import datasets
import numpy as np
import pytest
import safetensors.torch
import torch

from omni import Capture, OmniError, load_states
from omni.testing import FakeServer
from tests.tiny_models import assert_rows_match

CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Bye"},
]
ASSISTANT_TOKENS = [*b"Hello", 258, *b"\nBye", 258, *b"\n"]


def test_speculators_gets_states_by_row_and_a_data_set_with_loss_masks(tiny, tiny_reference, harvest, write_rows):
    done = harvest(tiny, write_rows([CHAT, [], CHAT[:2]], "messages"), "--format", "speculators")
    table = datasets.load_from_disk(done.out / "data")
    assert sorted(path.name for path in done.out.glob("hs_*")) == ["hs_0.safetensors", "hs_2.safetensors"]
    assert table[1]["seq_len"] == 0
    assert table[0]["input_ids"][table[0]["loss_mask"]].tolist() == ASSISTANT_TOKENS
    for row in (0, 2):
        tensors = safetensors.torch.load_file(done.out / f"hs_{row}.safetensors")
        expected = tiny_reference.states(tensors["token_ids"].tolist())
        assert torch.equal(tensors["token_ids"], table[row]["input_ids"])
        assert_rows_match(tensors["hidden_states"], np.stack([expected[layer] for layer in (2, 2, 1, 4)], axis=1))
    with pytest.raises(OmniError, match="reads only omni"):
        load_states(done.out)


def test_a_prepared_data_set_keeps_its_masks_and_a_reply_gets_every_state(fake, harvest, tmp_path):
    table = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7, 8]], "loss_mask": [[0, 1, 0, 1]], "seq_len": [4]})
    table.with_format("torch").save_to_disk(tmp_path / "prepared")
    flags = ["--format", "speculators", "--layers", "1,2", "--max-length", 3, "--max-tokens", 2]
    done = harvest(fake, tmp_path / "prepared", *flags)
    assert datasets.load_from_disk(done.out / "data")[0]["loss_mask"].tolist() == [False, True, False, True, True]
    assert safetensors.torch.load_file(done.out / "hs_0.safetensors")["hidden_states"].shape == (5, 2, 32)
    assert "which is layer 4" in done.log


def test_specforge_gets_three_layers_side_by_side_and_the_normed_output(tiny, tiny_reference, harvest, write_rows):
    done = harvest(tiny, write_rows([CHAT], "messages"), "--format", "specforge", "--layers", "1,2,3")
    tensors = torch.load(done.out / "rows_0-2000/data_0.ckpt", weights_only=True)
    expected = tiny_reference.states(tensors["input_ids"].tolist())
    assert tensors["input_ids"][tensors["loss_mask"] == 1].tolist() == ASSISTANT_TOKENS
    assert_rows_match(tensors["aux_hidden_state"], np.hstack([expected[layer] for layer in (1, 2, 3)])[None])
    assert_rows_match(tensors["hidden_state"], expected["final"][None])


def test_specforge_keeps_bfloat16(fake, harvest, write_rows):
    done = harvest(fake, write_rows(["abc"]), "--format", "specforge", "--dtype", "bfloat16")
    expected = torch.from_numpy(fake.generate("abc", max_tokens=0, capture=Capture("final")).hidden["final"])
    assert torch.equal(torch.load(done.out / "rows_0-2000/data_0.ckpt")["hidden_state"][0], expected.bfloat16())


def test_saelens_gets_rows_of_one_length_cut_across_shards(tiny, tiny_reference, harvest, write_rows):
    texts = ["abc", "a longer row of text", "", "de", "the last row."]
    flags = ["--format", "saelens", "--layers", "2,-1", "--context-size", 8, "--shard-mb", 0]
    table = datasets.load_from_disk(harvest(tiny, write_rows(texts), *flags).out)
    columns = table.with_format("numpy")[:]
    assert columns["token_ids"].ravel().tolist() == list("".join(texts).encode())[:32]
    for hook, layer in (("blocks.2.hook_resid_pre", 2), ("blocks.3.hook_resid_post", 4)):
        expected = np.concatenate([tiny_reference.states(text.encode())[layer] for text in texts if text])
        assert table.features[hook].shape == (8, 64)
        assert_rows_match(columns[hook], expected[:32].reshape(4, 8, 64))


def test_online_completions_answer_with_a_whole_file_of_the_prompts_states(fake, tmp_path):
    def post(route, **fields):
        body = json.dumps({"model": "fake", "max_tokens": 1, "return_token_ids": True, **fields}).encode()
        with urllib.request.urlopen(server.url + route, body) as response:
            return json.load(response)

    with FakeServer(states_dir=str(tmp_path / "states")) as server:
        plain = post("/v1/completions", prompt=[5, 6, 7])
        chat = post("/v1/chat/completions", messages=CHAT, add_generation_prompt=False, continue_final_message=False)
    assert plain["choices"][0]["prompt_token_ids"] == [5, 6, 7] and "hidden_states" not in plain["choices"][0]
    for reply, token_ids in ((plain, [5, 6, 7]), (chat, chat["prompt_token_ids"])):
        path = Path(reply["kv_transfer_params"]["hidden_states_path"])
        tensors, hidden = safetensors.torch.load_file(path), fake.generate(token_ids, capture=Capture("all")).hidden
        assert path.parent == tmp_path / "states" and tensors["token_ids"].tolist() == token_ids
        expected = np.stack([hidden[layer][: len(token_ids)] for layer in (2, 2, 1, 4)], axis=1)
        np.testing.assert_array_equal(tensors["hidden_states"], expected)
