"""Gradients on their way through stages, against the same model served plainly."""

import numpy as np
import pytest

from omni.pipeline import Pipeline
from tests.gradients.support import asking
from tests.pipeline.support import stage

ASKED = asking([1, "final"], "last_prompt") | {"max_tokens": 4}


@pytest.fixture(scope="module")
def pipeline(tiny):
    """Its guard reads layer 2."""
    thinker = stage("thinker", "Generate", address=tiny.address, capture={"layers": [2]})
    with Pipeline([thinker, stage("guard", "Guard") | {"allow": ["capture", "steer"]}]) as pipeline:
        yield pipeline


def test_a_caller_gets_the_gradients_of_its_own_layers_and_not_of_the_guards(pipeline, tiny):
    got, wanted = (each.generate("Hello", **ASKED) for each in (pipeline, tiny))
    assert wanted.gradients[1].any() and got.data["shown"][:, 0].sum() == len(wanted.positions)
    for name in "token_ids", "positions", "hidden", "gradients", "finish_reason":
        np.testing.assert_equal(getattr(got, name), getattr(wanted, name))


def test_every_chunk_has_gradients_shaped_like_its_states(pipeline):
    for chunk in pipeline.stream("Hello", **ASKED):
        assert [rows.shape for rows in chunk.gradients.values()] == [(len(chunk.positions), 64)] * 2
