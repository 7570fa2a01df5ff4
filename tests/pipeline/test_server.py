"""A pipeline's processes: starting, dying and stopping."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from omni import LaunchError, ServerError
from omni.pipeline import Pipeline
from tests.forking import spawning
from tests.pipeline.support import stage
from tests.servers import wait_until


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@spawning()
def test_killed_stage_fails_its_requests_by_name_and_the_rest_drain(tmp_path):
    counter = stage("counter", "Count", after=[], marks=tmp_path) | {"env": {"COLOUR": "red"}}
    with Pipeline([stage("victim", "Pid"), stage("relay", "Relay"), counter]) as pipeline:
        assert (tmp_path / "started").read_text() == "red"
        processes = psutil.Process(pipeline.pid).children(recursive=True)
        stream = pipeline.stream("x", stages=["victim", "relay"], stage_options={"victim": {"linger": 1000}})
        [pid] = next(stream).data["pid"]
        assert pid in [process.pid for process in processes]
        os.kill(pid, signal.SIGKILL)
        killed_at = time.monotonic()
        for attempt in (lambda: next(stream), lambda: pipeline.generate("x"), pipeline.stats):
            with pytest.raises(ServerError, match="stage 'victim'"):
                attempt()
        assert time.monotonic() - killed_at < 10

        running = pipeline.stream("x", stages=["counter"], max_tokens=10, stage_options={"counter": {"delay": 0.05}})
        first = next(running)
        os.kill(pipeline.pid, signal.SIGTERM)
        assert [chunk.data["counter"][0] for chunk in (first, *running) if chunk.data] == list(range(10))
        wait_until(lambda: all(map(has_exited, processes)))
    assert (tmp_path / "stopped").exists()


@spawning()
def test_killed_model_is_named_and_no_stage_outlives_a_killed_pipeline():
    with Pipeline([stage("thinker", "Generate", backend="fake")], stream_window_mb=0.001) as pipeline:
        host, engine = psutil.Process(pipeline.pid).children(recursive=True)
        next(stream := pipeline.stream("x", max_tokens=4000))
        engine.kill()
        with pytest.raises(ServerError, match="stage 'thinker'"):
            list(stream)
        os.kill(pipeline.pid, signal.SIGKILL)
        wait_until(lambda: has_exited(host))


def test_stage_that_cannot_start_is_named():
    with pytest.raises(LaunchError, match="stage 'bad': OSError: no such weights"):
        Pipeline([stage("bad", "Broken")])


def test_importing_pipelines_loads_no_model_library():
    code = "import sys, omni.pipeline; print({'torch', 'piper', 'omni.server'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
