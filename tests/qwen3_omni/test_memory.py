"""The shipped config's memory on one 80 GB GPU, worked out from the published model's sizes."""

import pytest
import torch

from omni import LaunchError
from omni.config import ServerConfig, read_config_file
from omni.runner import devices
from tests.qwen3_omni.shipped import CONFIG_FILE

GIB = 1 << 30
GPU = 79 * GIB  # an 80 GB card has a little more
WEIGHTS = int(65.7 * GIB)  # of all three stages
# Layers x keys and values x heads x head_dim x bfloat16.
THINKER_TOKEN_BYTES = 48 * 2 * 4 * 128 * 2
TALKER_TOKEN_BYTES = 20 * 2 * 2 * 128 * 2
SLAB = (48 + 2) * 4096 * 2048 * 2
# Allowances, not measurements.
CONTEXTS = 3 * (GIB * 6 // 10)
STEPS = 2 * GIB
MEDIA = GIB

OPTIONS = {stage["name"]: stage["options"] for stage in read_config_file(CONFIG_FILE)["stages"]}
THINKER = {name: value for name, value in OPTIONS["thinker"].items() if name != "capture"}
TALKER_CACHE = OPTIONS["talker"]["kv_cache_tokens"] * TALKER_TOKEN_BYTES
STATE_CACHE = THINKER["state_cache_mb"] << 20
PENALTY_TABLES = THINKER["max_num_seqs"] * 152_064 * 8
ALL_LOADED = WEIGHTS + TALKER_CACHE + STATE_CACHE + PENALTY_TABLES + SLAB + CONTEXTS + STEPS


def thinker_tokens(monkeypatch, used, **settings):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (GPU - used, GPU))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 60 * GIB)
    return devices.kv_cache_tokens(ServerConfig(**settings), torch.device("cuda"), THINKER_TOKEN_BYTES, 65_536)


@pytest.mark.parametrize("used", [62 * GIB, ALL_LOADED], ids=["thinker first", "thinker last"])
def test_three_stages_fit_whichever_loads_first(monkeypatch, used):
    tokens = thinker_tokens(monkeypatch, used, **THINKER)
    assert tokens >= 32_768
    assert ALL_LOADED + tokens * THINKER_TOKEN_BYTES + MEDIA < GPU - 3 * GIB


def test_share_of_a_gpu_still_counts_all_that_is_in_use(monkeypatch):
    left = 0.9 * GPU - 62 * GIB - GIB // 2
    assert thinker_tokens(monkeypatch, 62 * GIB) == left // THINKER_TOKEN_BYTES


def test_share_that_other_stages_have_filled_names_the_way_out(monkeypatch):
    with pytest.raises(LaunchError, match=r"71680 of the GPU's 80896 MB.*61440 by this model.*--kv-cache-tokens"):
        thinker_tokens(monkeypatch, 70 * GIB, gpu_memory_utilization=0.85)
