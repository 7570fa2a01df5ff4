"""Folders with no `weights_id`, from a server whose weights were updated, still open and resume."""

import json
import shutil

from omni import load_states
from tests.released.harvests import describe_rows
from tests.released.later_harvests import DATA, MODEL, SERVER, harvest, update
from tests.servers import serve_in_thread
from tests.tiny_models import assert_rows_match


def test_it_opens_whole():
    states = load_states(DATA / "whole")
    assert describe_rows(states) == json.loads((DATA / "whole.rows.json").read_text())
    assert (states.columns, states.manifest.weights_id) == ({"label": ["007", None, "b"]}, None)


def test_it_resumes_at_its_version_of_the_weights_and_then_has_their_id(tmp_path):
    out = shutil.copytree(DATA / "stopped", tmp_path / "out")
    with serve_in_thread(model=str(MODEL), **SERVER) as client:
        assert "weights_version was 1 and is now 0" in harvest(client, out, "0,2")
        update(client)
        assert "ascending order" in harvest(client, out, "2,0")  # as it was begun
        assert harvest(client, out, "0,2") == 3  # the empty row fails
        assert load_states(out).manifest.weights_id == client.info().weights_id
    for resumed, whole in zip(load_states(out).skip_failed(), load_states(DATA / "whole").skip_failed(), strict=True):
        assert resumed.positions.tolist() == whole.positions.tolist() == [0, 2]
        for layer, rows in whole.hidden.items():
            assert_rows_match(resumed.hidden[layer], rows)
