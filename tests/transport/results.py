import numpy as np

from omni import Capture

ALL = Capture("all")


def assert_same(chunks, expected):
    """The chunks, joined, equal a result."""
    chunks = list(chunks)
    assert [token_id for chunk in chunks for token_id in chunk.token_ids] == expected.token_ids
    assert "".join(chunk.text for chunk in chunks) == expected.text
    assert np.concatenate([chunk.positions for chunk in chunks]).tolist() == expected.positions.tolist()
    for layer, rows in expected.hidden.items():
        assert np.array_equal(np.concatenate([chunk.hidden[layer] for chunk in chunks]), rows)
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [expected.finish_reason]
