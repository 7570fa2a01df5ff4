import re
import subprocess
import sys

from tests.servers import ROOT


def output_of(name, server):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name, "--connect", server.address], text=True)


def test_the_probe_classifies_held_out_reviews_from_a_watch(smollm):
    right, total = re.search(r"held-out accuracy: (\d+) of (\d+)", output_of("probe.py", smollm)).groups()
    assert int(total) == 16 and int(right) >= 14  # a coin does so twice in a thousand tries


def test_the_steering_vector_turns_the_reply_each_way(smollm):
    down, plain, up = (line.split(maxsplit=2) for line in output_of("steering.py", smollm).splitlines()[2:])
    assert float(down[1]) + 1 < float(plain[1]) < float(up[1]) - 1
    assert "terrible" in down[2] and "terrible" not in plain[2] + up[2]
