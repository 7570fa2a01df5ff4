import re
import subprocess
import sys

import pytest

from omni import Engine
from tests.servers import ROOT

pytestmark = pytest.mark.slow


def output_of(name, server, *flags):
    command = [sys.executable, ROOT / "examples" / name, "--connect", server.address, *flags]
    return subprocess.check_output(command, text=True)


def test_the_probe_classifies_held_out_reviews_from_a_watch(smollm):
    right, total = re.search(r"held-out accuracy: (\d+) of (\d+)", output_of("probe.py", smollm)).groups()
    assert int(total) == 16 and int(right) >= 14  # a coin does so twice in a thousand tries


def test_the_steering_vector_turns_the_reply_each_way(smollm):
    down, plain, up = (line.split(maxsplit=2) for line in output_of("steering.py", smollm).splitlines()[2:])
    assert float(down[1]) + 1 < float(plain[1]) < float(up[1]) - 1
    assert "terrible" in down[2] and "terrible" not in plain[2] + up[2]


def test_induction_heads_are_found(smollm, tmp_path):
    output = output_of("induction_heads.py", smollm, "--plot", tmp_path / "plot.png")
    scores = [float(line.split()[-1]) for line in output.splitlines()[1:]]
    assert scores[0] > 0.5 and (tmp_path / "plot.png").stat().st_size  # attending evenly scores about 0.02


def test_the_patch_map_moves_from_the_changed_name_to_the_last_position(smollm, tmp_path):
    output = output_of("patch_map.py", smollm, "--plot", tmp_path / "plot.png", "--every", "29")
    first, last = output.splitlines()
    assert re.match(r"layer 0: most at ' Mary', 1\.00", first) and "most at ' to'" in last


def test_an_autoencoder_is_trained_on_a_harvest_and_read_live(smollm, tmp_path):
    output = output_of("autoencoder.py", smollm, "--plot", tmp_path / "plot.png", "--steps", "60")
    assert float(re.search(r"explains (\d+)%", output)[1]) > 30
    assert output.count("feature ") > 5


def test_direct_logit_attribution_finds_the_name_movers_that_wang_et_al_report(tmp_path):
    with Engine("openai-community/gpt2", device="cpu", allow_load=True) as gpt2:
        _, movers, negative = output_of("name_movers.py", gpt2, "--plot", tmp_path / "plot.png").splitlines()
    assert re.findall(r"(\S+) \(", movers + negative) == ["9.9", "9.6", "10.0", "10.7", "11.10"]
    assert (tmp_path / "plot.png").stat().st_size


def test_a_reply_goes_through_a_spliced_autoencoder(smollm):
    output = output_of("splice.py", smollm, "--steps", "60")
    _, spliced, amplified = re.findall(r": (['\"].*)", output)
    assert spliced != amplified and 0 < int(re.search(r"lost (\d+)%", output)[1]) < 80


def test_a_trainer_pushes_its_weights_and_gets_its_own_states_back(tiny_llama):
    command = [sys.executable, ROOT / "examples/push_weights.py", "--model", tiny_llama]
    steps = re.findall(
        r"version (\d): .* moved by (\S+), .* trainer's by (\S+)", subprocess.check_output(command, text=True)
    )
    assert [version for version, _, _ in steps] == ["1", "2", "3"]
    assert all(float(error) < 1e-3 < float(moved) for _, moved, error in steps)
