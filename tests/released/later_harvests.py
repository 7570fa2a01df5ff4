"""Harvests of the last commit that recorded no `weights_id`. Running this file writes them, and they are never edited.

git worktree add /tmp/release b5fdd6b
PYTHONPATH=/tmp/release python tests/released/later_harvests.py
"""

import json
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np

import omni
from omni.cli import main
from omni.harvest.folder import Folder

DATA = Path(__file__).parent / "later_data"
MODEL = Path(__file__).parent.parent / "weights/written/gptq-8"
SERVER = {"device": "cpu", "served_model_name": "tiny", "allow_load": True, "kv_cache_tokens": 1024}
CORPUS = [{"input_ids": [3, 1, 4, 1], "label": "007"}, {"input_ids": []}, {"input_ids": [5, 9, 2], "label": "b"}]
FLAGS = ["--layers", "1,mlp_out.0", "--shard-mb", "0"]


def update(client, scale=1.5):
    client.update_weights({"model.layers.0.input_layernorm.weight": np.full(client.info().hidden_size, scale)})


def harvest(client, out, positions):
    """Gives the exit status, or the message that it exits with."""
    flags = [*FLAGS, "--positions", positions, "--connect", client.address]
    try:
        main(["harvest", str(DATA / "corpus.jsonl"), "--out", str(out), *flags])
    except SystemExit as ending:
        return ending.code


if __name__ == "__main__":
    from harvests import describe_rows

    assert not DATA.is_relative_to(Path(omni.__file__).parent.parent), "put a checkout of the release on PYTHONPATH"
    DATA.mkdir()
    (DATA / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in CORPUS))
    commit = Folder.commit

    def commit_and_stop(*arguments):
        commit(*arguments)
        raise KeyboardInterrupt

    with omni.Engine(MODEL, **SERVER) as engine:
        update(engine)
        harvest(engine, DATA / "whole", "2,0")
        with mock.patch.object(Folder, "commit", commit_and_stop), suppress(KeyboardInterrupt):
            harvest(engine, DATA / "stopped", "2,0")
    (DATA / "whole.rows.json").write_text(json.dumps(describe_rows(omni.load_states(DATA / "whole"))) + "\n")
    for lock in DATA.glob("*/.lock"):
        lock.unlink()
