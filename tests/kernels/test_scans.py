"""The recurrences over packed rows, against their definitions in float64."""

from itertools import accumulate

import pytest
import torch

from omni.kernels.cpu import scans
from tests.model_types import WIDE_STATES, save_tiny_type
from tests.models.driver import load, run

HEADS, GROUPS, LENGTH = 4, 2, 40
PLACES = [4, 0, 2]  # of three sequences' states, in a pool of five
CHUNKS = [[1, 17, 2], [1, 1, 37], [38, 22, 1]]  # each step's rows of each sequence


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(len(PLACES), LENGTH, *shape, generator=generator) - 0.5 for shape in shapes]


def by_head(shared):
    return shared.double().repeat_interleave(HEADS // GROUPS, dim=1)


def in_chunks(scan, state_shape, *inputs):
    """With an empty sequence last, as a replay has."""
    pool, done, outputs = torch.zeros(5, *state_shape), [0] * len(PLACES), [[] for _ in PLACES]
    for counts in CHUNKS:
        sequences = scans.Sequences(torch.tensor([0, *accumulate([*counts, 0])]).int(), torch.tensor([*PLACES, 99]))
        packed = [torch.cat([each[n, done[n] : done[n] + count] for n, count in enumerate(counts)]) for each in inputs]
        for n, part in enumerate(scan(sequences, pool, *packed).split(counts)):
            outputs[n].append(part)
            done[n] += len(part)
    assert not pool[[1, 3]].any()
    return torch.stack(list(map(torch.cat, outputs)))


def test_delta_rule():
    queries, keys, values, decays, rates = draw((GROUPS, 12), (GROUPS, 12), (HEADS, 48), (HEADS,), (HEADS,))
    decays, state, expected = decays + 0.5, torch.zeros(len(PLACES), HEADS, 12, 48).double(), []
    for row in range(LENGTH):
        key, state = by_head(keys[:, row])[..., None], state * decays[:, row, :, None, None]
        change = (values[:, row] - (key * state).sum(dim=2)) * rates[:, row, :, None]
        state = state + key * change[:, :, None]
        expected.append((by_head(queries[:, row])[..., None] * state).sum(dim=2))
    actual = in_chunks(scans.delta_rule, (HEADS, 12, 48), queries, keys, values, decays, rates)
    torch.testing.assert_close(actual, torch.stack(expected, dim=1).float())


def test_state_space():
    inputs, writes, reads, decays = draw((HEADS, 7), (GROUPS, 32), (GROUPS, 32), (HEADS,))
    decays, state, expected = decays + 0.5, torch.zeros(len(PLACES), HEADS, 7, 32).double(), []
    for row in range(LENGTH):
        state = state * decays[:, row, :, None, None] + inputs[:, row, ..., None] * by_head(writes[:, row])[:, :, None]
        expected.append((state * by_head(reads[:, row])[:, :, None]).sum(dim=3))
    actual = in_chunks(scans.state_space, (HEADS, 7, 32), inputs, writes, reads, decays)
    torch.testing.assert_close(actual, torch.stack(expected, dim=1).float())


@pytest.mark.parametrize("length", [3, 4])
def test_convolution(length):
    (rows,), weight = draw((560,)), torch.randn(560, 1, length)
    expected = torch.conv1d(rows.mT, weight, padding=length - 1, groups=560)[..., :LENGTH].mT
    actual = in_chunks(lambda *args: scans.convolution(*args, weight[:, 0].T.contiguous()), (560, length), rows)
    torch.testing.assert_close(actual, expected)


def test_a_state_outside_the_pool_is_refused():
    sequences = scans.Sequences(torch.tensor([0, 1]).int(), torch.tensor([2]))
    with pytest.raises(ValueError, match="outside their tensors"):
        scans.convolution(sequences, torch.zeros(2, 16, 4), torch.zeros(1, 16), torch.zeros(4, 16))


@pytest.mark.parametrize(("model_type", "scan"), [("qwen3_5_text", "delta_rule"), ("mamba2", "state_space")])
def test_a_served_model_uses_them_on_the_whole_batch(tmp_path, monkeypatch, model_type, scan):
    """If they failed the start-up check, the model would still be right, and only slow."""
    decoder = load(save_tiny_type(model_type, tmp_path, **WIDE_STATES[model_type]))
    calls, kernel = [], getattr(scans, scan)
    monkeypatch.setattr(scans, scan, lambda *args: calls.append(len(args[2])) or kernel(*args))
    run(decoder, [[5] * 17, [5] * 3], chunk_sizes=[16])
    assert set(calls) == {19, 1}
