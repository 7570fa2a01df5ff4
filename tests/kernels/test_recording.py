"""torch's operations on the CPU's kernels, and recordings that repeat a pass on any number of rows."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

from omni.kernels.callbacks import UnrecordableError, if_wanted, in_python
from omni.kernels.cpu import CpuKernels
from omni.kernels.cpu.replay.tracing import PythonCall

KERNELS, WIDTH = CpuKernels(), 72
torch.manual_seed(0)
VECTOR, MATRIX = torch.randn(WIDTH), torch.randn(10, WIDTH) / 8


def heads(rows):
    return rows.view(1, -1, 6, 12).transpose(1, 2)


def rotated(rows):
    first, second = heads(rows).chunk(2, dim=-1)
    turned = heads(rows) * rows[None, None, :, :12] + torch.cat([-second, first], dim=-1) * 0.3
    return turned.transpose(1, 2).reshape(len(rows), -1)


def in_place(rows):
    own = rows.clone().mul_(VECTOR).sub_(1)
    own[:, ::2] = rows[:, 1::2]
    own[:, :3].fill_(2.0)
    return own.div_(3).add_(rows)


LOWERED = {
    "rope": rotated,
    "in place": in_place,
    "arithmetic": lambda rows: (VECTOR * rows - 2) / (rows.abs().sqrt() + 1) + (rows**2 + 1).rsqrt() + rows**3,
    "reciprocal": lambda rows: 2 / (rows.exp() + 1),
    "interleaved": lambda rows: torch.stack([-rows[:, 1::2], rows[:, ::2]], dim=-1).flatten(1),
    "clamps": lambda rows: rows.clamp(max=1) + rows.clamp(-2, 3) + rows.relu(),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": F.softplus,
    "gelu": F.gelu,
    "gelu by tanh": lambda rows: F.gelu(rows, approximate="tanh"),
    "layer norm": lambda rows: F.layer_norm(rows, [WIDTH], VECTOR, VECTOR),
    "rms norm of heads": lambda rows: F.rms_norm(heads(rows), [12], VECTOR[:12]).transpose(1, 2).reshape(rows.shape),
    "sums": lambda rows: rows.mean(-1, keepdim=True) + rows[:, :5].sum(dim=1)[:, None],
    "router": lambda rows: F.linear(rows, MATRIX, VECTOR[:10]).softmax(-1).topk(3).values,
    "places": lambda rows: rows.topk(4).indices,
}
IN_PYTHON = {
    "cosine": lambda rows: rows.cos() * 2,
    "sizes": lambda rows: rows + torch.arange(len(rows))[:, None] - 1,
    "literal": lambda rows: rows * torch.tensor(2.0).add_(1),
    "indexed": lambda rows: VECTOR[rows.argmax(dim=1)] + 1,
    "callback": lambda rows: in_python(lambda own: {"twice": (own * 2,)}, rows + 1)["twice"][0] + 1,
}


class Replayer:
    def __init__(self, function):
        @contextmanager
        def prepare(num_rows):
            self.rows = torch.randn(num_rows, WIDTH)
            yield

        def run():
            in_python(lambda target: target.copy_(self.rows), rows := torch.empty_like(self.rows))
            in_python(setattr, self, "result", function(rows))

        self.recording = KERNELS.record(prepare, run, 700)
        self.num_calls_in_python = sum(isinstance(each, PythonCall) for each in self.recording._calls) - 2

    def __call__(self, rows, labels=()):
        self.rows = rows
        self.recording(len(rows), labels)
        return self.result.clone()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", LOWERED)
def test_a_lowered_operation_equals_torchs_and_gives_a_row_the_same_bits_in_any_batch(name):
    function, rows = LOWERED[name], torch.randn(300, WIDTH) * torch.logspace(-4, 1, 300)[:, None]
    replay = Replayer(function)
    whole = replay(rows)
    torch.testing.assert_close(
        whole,
        function(rows),
        rtol=1e-5,
        atol=2e-6 * ("gelu" in name or "norm" in name or name in ("sums", "arithmetic")),
    )
    with KERNELS.lowered():
        eager = function(rows[7:10])
    assert torch.equal(eager, whole[7:10]) and torch.equal(replay(rows[-1:]), whole[-1:])
    assert replay.num_calls_in_python == 0


@pytest.mark.parametrize("name", ["clamps", "silu", "sigmoid", "tanh", "softplus", "gelu", "gelu by tanh", "router"])
def test_huge_values_and_nan_come_out_as_from_torch(name):
    rows = torch.tensor([-1e12, -200, 200, 1e12, torch.nan])[:, None].repeat(1, WIDTH)
    torch.testing.assert_close(Replayer(LOWERED[name])(rows), LOWERED[name](rows), equal_nan=True)


@pytest.mark.parametrize("name", IN_PYTHON)
def test_what_has_no_kernel_is_called_in_each_replay(name):
    replay = Replayer(IN_PYTHON[name])
    for rows in torch.randn(1, WIDTH), torch.randn(33, WIDTH), torch.randn(1, WIDTH):
        assert torch.equal(replay(rows), IN_PYTHON[name](rows))
    assert replay.num_calls_in_python > 0


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda rows: rows * 2 if rows.sum() > 0 else rows, "values"),
        (lambda rows: rows * len(rows[:, 0].tolist()), "values"),
        (lambda rows: rows[rows[:, 0] < 99], "values"),
        (lambda rows: rows.exp() if len(rows) > 8 else rows + rows.exp(), "number of rows"),
        (lambda rows: rows * torch.tensor(float(len(rows))), "number of rows"),
        (lambda rows: rows * VECTOR[: len(rows), None], "number of rows"),
        (lambda rows: rows / len(rows), "proportion"),
        (lambda rows: rows[:, :1] * rows[:, 0], "proportion"),
    ],
)
def test_a_pass_that_a_replay_would_get_wrong_is_refused(function, reason):
    with pytest.raises(UnrecordableError, match=reason):
        Replayer(function)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_long_pass_reuses_its_memory_and_pauses_only_where_it_is_asked_to(set_threads, threads):
    """Five threads are more than most test machines have cores for, so some come late or are held up."""
    set_threads(threads)
    up, down = KERNELS.linear(torch.randn(512, WIDTH) / 8), KERNELS.linear(torch.randn(WIDTH, 512) / 30)

    def forward(rows, edit=lambda layer, rows: if_wanted(str(layer), torch.Tensor.neg_, rows)):
        for layer in range(20):
            rows = rows + down(F.silu(up(KERNELS.add_rms_norm(rows, None, VECTOR, 1e-5))))
            edit(layer, rows)
        return rows

    replay = Replayer(forward)
    assert replay.recording._memory.nbytes < 700 * 4 * (4 * WIDTH + 3 * 512)
    for count in [1, 2, 700, 13, 1, 64] * 5:
        rows = torch.randn(count, WIDTH)
        with KERNELS.lowered():
            expected = forward(rows, lambda layer, own: own.neg_() if layer == 3 else None)
        assert torch.equal(replay(rows, {"3"}), expected)
    with pytest.raises(ValueError, match="up to 700 rows"):
        replay(torch.zeros(701, WIDTH))


def test_a_kernel_that_refuses_ends_the_replay_and_spoils_no_later_one():
    table = KERNELS.linear(MATRIX)
    replay = Replayer(lambda rows: table.weight_rows(rows[:, 0].abs().int()) * 2)
    with pytest.raises(ValueError, match="outside the embedding table"):
        replay(torch.full((3, WIDTH), 10.0))
    assert torch.equal(replay(torch.full((3, WIDTH), 9.0)), MATRIX[[9, 9, 9]] * 2)
