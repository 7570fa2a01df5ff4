import os
import re
import subprocess
import sys

import psutil
import pytest

from benchmarks.gpu.report import GPU_TESTS, ROOT, run, verdicts
from tests.servers import wait_until


def test_each_count_is_compared_with_the_fastest_peer_that_reached_it():
    ours = {"1": {"bare": 100, "three layers": 98}, "32": {"bare": 2000, "three layers": 1800}}
    engines = {
        "omni": {"outcome": "ok", "fallbacks": ["graphs are off"], "tokens_per_s": ours},
        "sglang": {"outcome": "stopped after 135 s", "tokens_per_s": {"1": {"bare": 140}}},
        "vllm": {"outcome": "ok", "tokens_per_s": {"1": {"bare": 120}, "32": {"bare": 1500}}},
    }
    *outcomes, lone, many = verdicts(engines)
    assert outcomes == ["omni: ok", "sglang: stopped after 135 s", "vllm: ok", "fallback: graphs are off"]
    assert "cost 2.0%" in lone and "0.70x sglang" in lone
    assert "cost 10.0%" in many and "1.20x vllm" in many


def test_a_part_that_overruns_is_stopped_with_its_workers():
    result = run(["sh", "-c", "sleep 60 & echo $!; wait"], 1)
    assert result["outcome"] == "stopped after 1 s"

    def has_ended():
        try:
            return psutil.Process(int(result["log"][0])).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)
    assert run([sys.executable, "-c", "raise SystemExit('why')"], 30) == {"outcome": "failed", "log": ["why"]}


@pytest.mark.slow
def test_every_gpu_test_is_reached_with_only_the_packages_of_text_models(tmp_path):
    missing = "av", "silero_vad", "openai", "datasets", "sae_lens", "speculators", "compressed_tensors", "torchvision"
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({missing}))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = ["make", "test-gpu", f"PYTHON={sys.executable}"]
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert " ".join(GPU_TESTS) in ran.stdout and re.search(r"= \d+ skipped, \d+ deselected", ran.stdout), ran.stdout
    assert "there is no CUDA device to measure" in ran.stderr
    marked = [path for path in ROOT.glob("tests/**/*.py") if re.search(r"mark\.gpu", path.read_text())]
    on_sglang = subprocess.check_output(["make", "--silent", "--dry-run", "test-sglang-gpu"], cwd=ROOT, text=True)
    reached = (*GPU_TESTS, on_sglang.split()[-1])
    assert marked and all(str(path.relative_to(ROOT)).startswith(reached) for path in marked)
