"""A harvest with `--gradient-of`."""

import itertools
import json

import numpy as np
import pytest

from omni import Program, load_states
from omni.harvest import run
from omni.harvest.corpus import Corpus
from omni.harvest.manifest import Settings
from tests.gradients.support import assert_like_autograd, expected_for, logit_difference
from tests.harvest.test_run import contents

TEXTS = ["Hello", "", "a longer row of text", "b"]
PROGRAM = Program(logit_difference, "last_prompt")


@pytest.fixture
def flags(tmp_path):
    PROGRAM.save(path := tmp_path / "metric.safetensors")
    return ["--layers", "1,mlp_out.2", "--program", path, "--gradient-of", "metric"]


def version_of(folder):
    return json.loads((folder / "manifest.json").read_text())["version"]


@pytest.mark.parametrize("more", [[], ["--max-tokens", 3, "--positions", "0,-1", "--shard-mb", 0]])
def test_each_row_is_read_back_with_autograds_gradients(tiny, tiny_reference, harvest, write_rows, flags, more):
    done = harvest(tiny, write_rows(["Hello", "", "a longer row of text"]), *flags, *more)
    states = load_states(done.out)
    assert (done.status, list(states.failures), len(states.skip_failed())) == (3, [1], 2)
    for result in states.skip_failed():
        assert_like_autograd(result, expected_for(tiny_reference.model, result, "last_prompt"))


def test_a_stopped_harvest_resumes_to_the_same_files(tiny, write_rows, tmp_path):
    class Stopping(run.Observer):
        rows = itertools.count()

        def on_start(self, manifest, remaining_bytes):
            assert remaining_bytes == sum(map(len, TEXTS)) * 2 * 64 * 4

        def on_row(self, outcome):
            if next(self.rows) == 3:
                raise KeyboardInterrupt

    def write(out, observer=None):
        settings = Settings(layers=[1], gradient_of="metric")
        run.harvest(tiny, corpus, out, settings, program=PROGRAM, shard_bytes=1, observer=observer)
        return contents(out)

    corpus = Corpus(write_rows(TEXTS), None)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "stopped", Stopping())
    assert load_states(tmp_path / "stopped").manifest.num_done == 3
    assert write(tmp_path / "stopped") == write(tmp_path / "whole")


def test_only_a_folder_with_gradients_has_version_2_and_the_kinds_never_mix(tiny, harvest, write_rows, flags, tmp_path):
    source, both = write_rows(["Hello"]), ["--layers", "1,metric", "--program", flags[3]]
    Program(logit_difference).save(flags[3])
    plain = harvest(tiny, source, *both, out=tmp_path / "plain").out
    graded = harvest(tiny, source, *both, "--gradient-of", "metric").out
    assert (version_of(plain), version_of(graded), load_states(plain)[0].gradients) == (1, 2, {})
    assert "gradient_of was 'metric' and is now None" in harvest(tiny, source, *both).status
    assert "gradient_of was None" in harvest(tiny, source, *both, "--gradient-of", "metric", out=plain).status


def test_float16_gets_a_caution_and_is_read_back_as_float32(tiny, harvest, write_rows, flags):
    done = harvest(tiny, write_rows(["Hello"]), *flags, "--dtype", "float16", "--pool", "mean")
    gradients = load_states(done.out)[0].gradients[1]
    assert "rounds small gradients to 0" in done.log
    assert (gradients.shape, gradients.dtype) == ((1, 64), np.float32)


@pytest.mark.parametrize("name", ["speculators", "specforge", "saelens"])
def test_a_format_with_no_place_for_them_refuses_by_name(tiny, harvest, write_rows, flags, name):
    done = harvest(tiny, write_rows(TEXTS), *flags, "--format", name)
    assert f"--gradient-of doesn't apply to --format {name}" in done.status and not done.out.exists()


def test_what_the_server_refuses_leaves_no_folder(tiny, fake, harvest, write_rows):
    for server in tiny, fake:
        done = harvest(server, write_rows(TEXTS), "--layers", 1, "--gradient-of", "metric")
        assert "gradient_of" in done.status and not done.out.exists()
