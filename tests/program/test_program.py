"""Each operation against torch's own, on both devices, and what a program derives from its operations."""

import re
from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from omni import Capture, Steer
from omni.program import operations as op
from omni.program.compile import compile_capture, compile_steer
from omni.program.device import Device
from omni.program.model_sites import ModelSites
from omni.program.program import Program
from omni.program.store import Store
from omni.runner.torch_device import TorchDevice
from omni.transport import framing
from scheduling.plan import CacheWrite
from tests.servers import ROOT

MODEL = ModelSites(backend="native", dtype="bfloat16", num_layers=4, hidden_size=8, vocab_size=50, sites={"z.2": 20})
GENERATOR = torch.Generator().manual_seed(0)
X, Y, MATRIX, HEAD = (torch.randn(shape, generator=GENERATOR) for shape in [(40, 8), (40, 8), (8, 3), (8, 50)])
VECTOR, PICKED = F.normalize(Y[:1]), np.array([5, 0, 2])
READS = op.Read((), (MODEL.site(1),)), op.Read((), (MODEL.site(2),))  # the values 0 and 1, which are X and Y
WEIGHT = op.Constant.of(MATRIX.numpy())

# What follows the two reads, and its result.
CASES = [
    ([op.Write((1,), MODEL.site(1))], Y),
    ([op.Columns((0,), PICKED)], X[:, PICKED]),
    ([op.Concatenate((1, 0))], torch.cat([Y, X], dim=1)),
    ([op.Add((0, 1))], X + Y),
    ([op.Constant.of(Y[0].numpy()), op.Subtract((2, 0))], Y[0] - X),
    ([WEIGHT, op.MatMul((0, 2))], X @ MATRIX),
    ([op.Columns((0,), PICKED), WEIGHT, op.MatrixRows((3,), PICKED), op.MatMul((2, 4))], X[:, PICKED] @ MATRIX[PICKED]),
    ([op.Norm((0,))], X.norm(dim=1, keepdim=True)),
    ([op.Sigmoid((0,))], X.double().sigmoid()),
    ([op.Softmax((0,))], X.softmax(dim=1)),
    ([op.KeepAbove((0, 1))], X * (X > Y)),
    ([op.KeepLargest((0, 1), 2)], X * (Y.topk(2).values[:, -1:] <= Y)),
    ([op.TopK((0,), 3)], torch.cat(X.topk(3)[::-1], dim=1)),
    ([op.FinalNorm((0,), 8), op.Unembed((2,), 50)], 2 * X @ HEAD),
    ([op.VectorEdit((0,), VECTOR.numpy(), np.float32([[1, 3, 1]]))], X - X @ VECTOR.T @ VECTOR + 3 * VECTOR),
]


class Head:
    def __init__(self, device):
        self.final_norm, self.logits = lambda rows: 2 * rows, lambda rows: rows @ device.upload(HEAD.numpy())


@pytest.mark.parametrize("device", [Device(), TorchDevice(torch.device("cpu"))], ids=["numpy", "torch"])
@pytest.mark.parametrize("max_values", [1, 2**20], ids=["in pieces", "whole"])
@pytest.mark.parametrize(("operations", "expected"), CASES, ids=[type(each[-1]).__name__ for each, _ in CASES])
def test_an_operation_that_was_sent_as_data_equals_torchs(device, max_values, operations, expected):
    device.head, device.max_values = Head(device), max_values
    program = framing.decode(framing.encode(Program((*READS, *operations))), Program)
    inputs = [device.upload(rows.numpy().copy()) for rows in (X, Y)]
    torch.testing.assert_close(torch.as_tensor(program.run(device, inputs)), expected)
    assert program.width == expected.shape[1]
    assert (np.asarray(inputs[0]) == X.numpy()).all() and (np.asarray(inputs[1]) == Y.numpy()).all()


def test_every_operation_has_a_case_and_can_be_sent():
    tested = {type(each) for operations, _ in CASES for each in (*READS, *operations)}
    written = {each for each in op.Operation.__subclasses__() if each.__name__ in vars(op)}
    assert tested == set(get_args(op.AnyOperation)) == written


def test_readers_share_a_format_only_if_they_ask_for_the_same_rows():
    captures = [
        Capture([1, 2]),
        Capture([2, 1]),
        Capture([1, 2], pool="mean"),
        Capture([1, 2], dtype="float16"),
        Capture([1, 2], lens=2),
        Capture([1, 2], lens=3),
        Capture([1, 2], project=MATRIX),
        Capture([1, 2], project=-MATRIX),
    ]
    keys = [compile_capture(MODEL, capture).format.key for capture in captures]
    assert len(set(keys)) == len(keys)
    assert compile_capture(MODEL, Capture([1, -3], positions="prompt")).format.key == keys[0]


def test_what_the_server_must_know_is_derived_from_the_operations():
    readout = compile_capture(MODEL, Capture([1, "z.2"]))
    assert readout.format.planes == (("layer.1", 0), ("z.2", 0), ("z.2", 1), ("z.2", 2))
    assert (readout.format.widths, readout.format.no_rows.dtype.name, readout.cost) == ([8, 20], "bfloat16", 0)
    assert [site.depth for site in readout.sites] == [1, 3] and not any(each.written for each in readout.programs)
    projected = compile_capture(MODEL, Capture([1, 2], project=MATRIX))
    assert (projected.format.no_rows.shape, projected.format.no_rows.dtype, projected.cost) == (
        (2, 0, 3),
        "float32",
        48,
    )
    steer = compile_steer(MODEL, Steer("z.2", np.ones(20)), range(5), 5).program
    assert steer.written == MODEL.site("z.2") and steer.vector_edit


def test_the_operation_that_the_contributors_guide_adds_needs_no_other_change():
    guide, scope = (ROOT / "CONTRIBUTING.md").read_text(), dict(vars(op))
    exec(re.search(r"(?s)## Add an operation.*?```python\n(.*?)```", guide)[1], scope)
    programs = [Program((READS[0], scope["Clip"]((0,), -1, high))) for high in (0.5, 1)]
    assert programs[0].width == 8 and programs[0].digest != programs[1].digest
    for device in Device(), TorchDevice(torch.device("cpu")):
        assert torch.as_tensor(programs[0].run(device, [device.upload(X.numpy())])).equal(X.clamp(-1, 0.5))


def test_rows_that_the_model_never_showed_are_not_read_from_stale_memory():
    store = Store.of_whole_sites(Device(), [MODEL.site(1), MODEL.site(2)], 40, np.zeros((80, 8), np.float32))
    store.write("layer.1", X.numpy())
    np.testing.assert_equal(store.read([("layer.1", 0)], PICKED)[0], X[PICKED].numpy())
    with pytest.raises(RuntimeError, match=r"never reached the site 'layer\.2'"):
        store.read([("layer.1", 0), ("layer.2", 0)], PICKED)
    with pytest.raises(RuntimeError, match="never reached"):
        store.read_runs([CacheWrite(("layer.2", 0), 0, 0, 16)])
