"""Traced functions against numpy's own results, on each kind of device, and what formulas derive."""

import copy
import re
from typing import get_args

import numpy as np
import pytest
import torch

from omni import Capture, Features, Program, Steer, programs
from omni.program import operations as op
from omni.program.binding import BoundProgram
from omni.program.compile import compile_capture, compile_steer
from omni.program.device import Device
from omni.program.formula import Formula
from omni.program.model_operations import Rows
from omni.program.model_sites import ModelSites
from omni.program.store import Store
from omni.runner.torch_device import TorchDevice
from omni.transport import framing
from scheduling.plan import CacheWrite
from tests.program.random_programs import STEPS
from tests.servers import ROOT

MODEL = ModelSites(backend="native", dtype="bfloat16", num_layers=4, hidden_size=12, vocab_size=50, sites={"z.2": 30})
X, Y, MATRIX = (
    np.random.default_rng(n).normal(size=s).astype("f") for n, s in enumerate([(40, 12), (40, 12), (12, 3)])
)
PICKED = np.array([5, 0, 2])


def _changed_in_place(x, y):
    x = x.copy()
    column, heads = x[:, 3], x.reshape(-1, 3, 4).swapaxes(1, 2)
    picked = x[:, [0, 1]]  # a copy, unlike those two
    column -= y[:, 0]
    picked += 5
    heads[:, 1:3, ::2] = 7
    np.maximum(x, -1, out=x)
    return np.column_stack([column, picked, x])


def _changed_under_masks(x, y):
    x, other, truths = copy.copy(x), copy.deepcopy(y), np.zeros_like(x > 0)
    x[y[:, 0] > 0] += Y[0]
    x[y[:, 1] > 0, :] = 2
    x[x < -1] *= 3
    truths |= y > 1
    truths[:, 0] = 5
    return np.clip(other, -1, 1, out=other) + x + truths + y


# Each takes the rows of two sites.
FUNCTIONS = {
    **{name: lambda x, y, f=name: getattr(np, f)(3 * x * (y < 1) / (y > -1)) for name in get_args(op.UnaryName)},
    **{name: lambda x, y, f=name: getattr(np, f)(np.floor(3 * x), np.ceil(y)) for name in get_args(op.BinaryName)},
    **{f"step {n}": lambda x, y, f=f: f(x, lambda *s: np.resize(Y, s)) for n, f in enumerate(STEPS)},
    "reflected": lambda x, y: 2 ** (1 - x) / (Y[0] + 9) + np.float32(2) * +y % 3,
    "truths": lambda x, y: (
        ((x > 0) + (y > 0)) * 3 + ((x > 0) ^ (y > 0)) + (x > 0).astype(int) + (y > 0).sum(1)[:, None]
    ),
    "any and all": lambda x, y: np.stack([(x > 2).any(1), np.all(y > -1, axis=-1)], axis=-1),
    "places": lambda x, y: np.column_stack([x.argmax(1), np.argmin(y, -1), np.argsort(x.reshape(-1, 3, 4), 1)[:, 0]]),
    "take": lambda x, y: np.take_along_axis(y, x.argsort()[:, :2], -1) + np.take(x, [1, -1], axis=1),
    "norms": lambda x, y: np.stack([np.linalg.norm(x, n, axis=1) for n in (None, 0, 1, 3, np.inf, -np.inf)], 1),
    "two axes": lambda x, y: x.reshape(-1, 2, 2, 3).sum((1, 3)) * y.reshape(-1, 2, 2, 3).var((-1, 2)),
    "new axes": lambda x, y: np.expand_dims(x, 1)[..., :3].squeeze(1)[:, None] * y[:, :2, None],
    "constants": lambda x, y: np.hstack([np.ones_like(x), np.zeros_like(y[:, :1]), np.full_like(x, -np.inf)]),
    "vector": lambda x, y: np.dot(x, Y[0]) + y.dot(MATRIX)[:, 1],
    "a large matrix": lambda x, y: x @ np.resize(Y, (12, 2000)),
    "in place": _changed_in_place,
    "masks": _changed_under_masks,
    "einsum": lambda x, y: (
        np.einsum("rhd,kdh->rkh", x.reshape(-1, 3, 4), Y[:2].reshape(2, 4, 3))
        + np.einsum("ra,ra->r", x, y)[:, None, None]
    ),
    "outer": lambda x, y: np.outer(x @ Y[0], Y[1]) + np.cumsum(y, -1) + x.round(1),
    "split": lambda x, y: np.hstack([np.split(x, 3, axis=1)[2], *np.split(y, [2, 5], -1)[::-1], x[:, Y[0] > 0]]),
    "kept truths": lambda x, y: ((x > 1).max(-1) + abs(y > 1).max(-1)) * np.count_nonzero(x > 0, 1) + ~(x > 2).max(1),
    "keywords": lambda x, y: (
        np.nan_to_num(x / (y > 0), posinf=3, neginf=-4).sum(1, dtype=float) + (x > 0).astype("u1", copy=False)[:, 0]
    ),
    "another's shape": lambda x, y: x.reshape(x.shape[0], -1, 4).swapaxes(1, 2).reshape(-1, y.shape[1]),
    "kept features": lambda x, y: programs.encode(Features(Y[:12], top_k=3), x),
}
SCANS = {
    **{name: lambda x, y, f=name: getattr(np, f).accumulate(x) for name in get_args(op.AccumulatedName)},
    "moving": lambda x, y: programs.moving_average(x, 7),
    "exponential": lambda x, y: programs.exponential_average(x, 0.9),
}


def traced(function):
    """As a server gets it."""
    program = Program(lambda sites: sites.__setitem__("out", function(sites[1], sites[2])))
    return framing.decode(framing.encode(program), Program)


def given_to(formula, device, rows=slice(None)):
    return {at: device.upload([X, Y][read.sites[0].depth - 1][rows].copy()) for at, read in formula.reads.items()}


@pytest.mark.parametrize("device", [Device(), TorchDevice(torch.device("cpu"))], ids=["numpy", "torch"])
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_traced_function_gives_what_numpy_gives(device, name):
    (formula,) = BoundProgram(traced(FUNCTIONS[name]), MODEL).formulas
    expected = np.asarray(FUNCTIONS[name](X, Y), np.float32).reshape(len(X), -1)
    if name == "sign" and device.xp is torch:  # whose sign of NaN is 0
        expected = np.nan_to_num(expected)
    for device.max_values in 1, 2**20:  # in pieces, and whole
        given = given_to(formula, device)
        np.testing.assert_allclose(np.asarray(formula.run(device, given)), expected, rtol=1e-5, atol=1e-5)
        np.testing.assert_equal(
            *({at: np.asarray(rows) for at, rows in each.items()} for each in (given, given_to(formula, device)))
        )
    assert formula.width == expected.shape[1]


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_has_the_same_bits_however_its_positions_are_cut(name):
    (formula,), states = BoundProgram(traced(SCANS[name]), MODEL).formulas, {}
    whole = formula.run(Device(), given_to(formula, Device()), {})
    cuts = [slice(*each) for each in [(0, 1), (1, 4), (4, 5), (5, 30), (30, 40)]]
    np.testing.assert_equal(
        np.vstack([formula.run(Device(), given_to(formula, Device(), cut), states) for cut in cuts]), whole
    )
    weights = np.tril(0.9 ** np.subtract.outer(np.arange(40), np.arange(40)))
    expected = {
        "moving": np.array([X[max(0, end - 7) : end].mean(0) for end in range(1, 41)]),
        "exponential": weights @ X / weights.sum(1, keepdims=True),
    }
    np.testing.assert_allclose(whole, expected.get(name, SCANS[name](X, Y)), rtol=1e-4, atol=1e-5)


def test_a_moving_average_recovers_from_a_huge_value():
    averages = programs.moving_average([1, 1e20, 1, 1, -np.inf, 1, 3], 2)
    np.testing.assert_allclose(averages, [1, 5e19, 5e19, 1, -np.inf, -np.inf, 2], rtol=1e-6)


def test_every_operation_has_a_case():
    tested = {type(each) for function in (FUNCTIONS | SCANS).values() for each in traced(function).operations}
    assert tested == set(get_args(op.AnyOperation))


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
    assert (readout.format.widths, readout.format.no_rows.dtype.name, readout.cost) == ([12, 30], "bfloat16", 0)
    assert [site.depth for site in readout.sites] == [1, 3]
    projected = compile_capture(MODEL, Capture([1, 2], project=np.ones((12, 2000))))
    assert (projected.format.no_rows.shape, projected.format.no_rows.dtype) == ((2, 0, 2000), "float32")
    assert projected.cost == 2 * 12 * 2000
    steer = compile_steer(MODEL, Steer("z.2", np.ones(30)), range(5), 5)
    assert steer.site.label == "z.2" and steer.formula.vector_edit


def test_the_operation_that_the_contributors_guide_adds_needs_no_other_change():
    guide, scope = (ROOT / "CONTRIBUTING.md").read_text(), dict(vars(op))
    exec(re.search(r"(?s)## Add an operation.*?```python\n(.*?)```", guide)[1], scope)
    formulas = [Formula([Rows((), (MODEL.site(1),)), scope["Roll"]((0,), shift)]) for shift in (2, 3)]
    assert formulas[0].width == 12 and formulas[0].digest != formulas[1].digest
    for device in Device(), TorchDevice(torch.device("cpu")):
        np.testing.assert_equal(np.asarray(formulas[0].run(device, {0: device.upload(X)})), np.roll(X, 2, axis=-1))


def test_rows_that_the_model_never_showed_are_not_read_from_stale_memory():
    store = Store.of_whole_sites(Device(), [MODEL.site(1), MODEL.site(2)], 40, np.zeros((80, 12), np.float32))
    store.write("layer.1", X)
    np.testing.assert_equal(store.read([("layer.1", 0)], PICKED)[0], X[PICKED])
    with pytest.raises(RuntimeError, match=r"never reached the site 'layer\.2'"):
        store.read([("layer.1", 0), ("layer.2", 0)], PICKED)
    with pytest.raises(RuntimeError, match="never reached"):
        store.copy_into(np.zeros((16, 1)), [CacheWrite(("layer.2", 0), 0, 0, 16)])
