"""The shipped config, pointed at the tiny checkpoint."""

from pathlib import Path

from omni.config import read_config_file
from tests.qwen3_omni.checkpoint import ACCEPT_LAYER

CONFIG_FILE = Path(__file__).parents[2] / "configs" / "qwen3-omni.yaml"


def shipped_stages(folder, **options_by_stage):
    stages = read_config_file(CONFIG_FILE)["stages"]
    for stage in stages:
        stage["options"] |= {"model": str(folder), "device": "cpu", **options_by_stage.get(stage["name"], {})}
    stages[0]["options"]["capture"]["layers"][1] = ACCEPT_LAYER
    return stages
