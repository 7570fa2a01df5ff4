"""Functions that can't be traced, graphs that can't be run, and files that hold no program."""

import copy
import random

import msgspec
import numpy as np
import pytest
from safetensors.numpy import save_file

from omni import Capture, Program, ProgramError, programs
from omni.errors import RequestError
from omni.http.core.bodies import read_struct
from omni.program import operations as op
from omni.program.binding import BoundProgram
from omni.program.compile import compile_capture
from omni.program.device import HOST
from omni.program.model_sites import ModelSites
from omni.program.sites import residual_sites, usual_place
from omni.transport import framing
from scheduling.delivery.reader import Reader
from tests.program.random_programs import RandomFunction
from tests.servers import ROOT

WIDTHS = residual_sites(4, 8) | {"z.1": 8, "mlp_out.1": 8, "mlp_act.2": 20}
SITES = {"model": 8} | {name: WIDTHS[name] for name in sorted(WIDTHS, key=usual_place)} | {"model.norm": 8}
MODEL = ModelSites(backend="native", dtype="float32", num_layers=4, hidden_size=8, vocab_size=50, sites=SITES)
ONES = np.ones(8)


def program_of(code, **options):
    scope = {"np": np, "programs": programs, "ONES": ONES}
    exec(compile(f"def function(s):\n    x = s[1]\n    {code}", "mine.py", "exec"), scope)
    return Program(scope["function"], **options)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("s[1] = s[2]", "the edit of 1 needs 2, which the model computes later"),
        ("s['z.1'] += s['mlp_out.1']", "needs 'mlp_out.1', which the model computes later"),
        ("s['blocks.0.hook_resid_pre'][:, 0] = x[:, 0]", "computes later"),
        ("s[-3] = s[-2]", "computes later"),
        ("s['final'] *= s['logits'][:, :1]", "computes later"),
        ("s[1] = np.cumsum(x, axis=0)", "the edit of 1 mixes positions"),
        ("s['a'] = programs.moving_average(x, 3); s[3] += s['a']", "the edit of 3 mixes positions"),
        ("s[1] = x - x.mean(0)", "axis=0 would mix positions"),
        ("s['a'] = np.linalg.norm(x)", "axis=None would mix positions"),
        ("s['a'] = x * x.sum(-1)", "use keepdims=True"),
        ("s['a'] = x[-1]", "would choose among positions"),
        ("s['a'] = x @ x.T", "keep the positions first"),
        ("s['a'] = ONES @ x", "would mix positions"),
        ("s['a'] = x.reshape(4, -1)", "one row for each position"),
        ("s['a'] = x + np.ones((5, 8))", "would give each position its own values"),
        ("s['a'] = np.cumprod(x, axis=1)", "only along the positions"),
        ("h = x.reshape(-1, 2, 4); s['a'] = h.reshape(-1, h.shape[-1])", "must keep one row for each position"),
        ("h = x.reshape(-1, 2, 4).swapaxes(1, 2).reshape(-1, 8); h += 1", "a change in place is unclear"),
        ("s['a'] = np.einsum('ra,sa->rs', x, x)", "only traced values have the positions"),
        ("s['a'] = x[:, True]", "an index must be"),
        ("s['a'] = x.astype(np.uint8)", "can't round as uint8 does"),
        ("s[1] = x if (x > 0).any(1) else -x", "Python can't branch"),
        ("s[1] = max(x, 0)", "Python can't branch"),
        ("s['a'] = [row for row in x]", "can't count or loop"),
        ("s['a'] = x / np.sqrt(x.shape[-1])", "a width is unknown"),
        ("s['a'] = np.array(x)", "has no numbers yet"),
        ("s['a'] = ONES[x.argmax(1)]", "has no numbers yet"),
        ("s['a'] = x[x > 0] + 1", "use np.where"),
        ("s['a'] = x.reshape(-1, 2, 4)[:, [0], [1]]", "take them in turn"),
        ("s['a'] = np.fft.fft(x)", "np.fft can't be traced"),
        ("s['a'] = x.sum(-1, initial=3)", "it got an unexpected keyword argument 'initial'"),
        ("s['a'] = x.softmax(-1)", "has no 'softmax'"),
        ("s['a'] = x & x", "take only truths"),
        ("total = np.zeros(8); total += x", "an array can't hold a traced value"),
        ("s['a'] = x * ('b' in s)", "doesn't know a model's sites"),
        ("s['a'] = 3", "must be computed from the model's sites"),
        ("s[2] = x.sum(1)", "this value has 1 axes"),
        ("[x := x + 1 for _ in range(3000)]", "more than 2048 operations"),
    ],
)
def test_what_cannot_be_traced_fails_in_the_client_with_its_line(code, reason):
    with pytest.raises(ProgramError) as caught:
        program_of(code)
    assert reason in str(caught.value) and "mine.py, line 3" in str(caught.value)


def test_an_error_quotes_the_line():
    def branching(sites):
        if sites[3].max(-1) > 2:
            sites[3] = 0

    with pytest.raises(ProgramError, match=r"test_refusals.py, line \d+: if sites\[3\].max\(-1\) > 2:"):
        Program(branching)


@pytest.mark.parametrize(("code", "reason"), [("x + 1", "assigns to no site"), ("return x + 1", "goes nowhere")])
def test_a_function_that_would_do_nothing_is_refused(code, reason):
    with pytest.raises(ProgramError, match=reason):
        program_of(code)


def test_an_array_that_changes_after_tracing_does_not_change_the_program():
    vector = np.ones(8, np.float32)
    program = Program(lambda sites: sites.__setitem__(1, sites[1] + vector))
    vector[:] = 2
    assert program.digest == program_of("s[1] = x + ONES").digest != program_of("s[1] = x + 2 * ONES").digest


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("s['a'] = x + np.ones(7)", r"operation 2 \(add, from line 3\): it can't take \[rows, 8\] and \[rows, 7\]"),
        ("s['a'] = x @ np.ones((7, 2))", "must be a matrix of 8 rows"),
        ("s['a'] = x.reshape(-1, 4)", r"8 values of one position don't make the shape \[4\]"),
        ("s['a'] = x[:, [8]]", "index 8 is out of bounds"),
        ("s['a'] = x[:, 9:]", "its result is empty"),
        ("s['a'] = programs.top_k(x, 9)[0]", "the 9 largest of 8 values"),
        ("s['mlp_act.2'] = x", "'mlp_act.2' is 20 wide"),
        ("s['a'] = s[5]", "layer 5 is out of range"),
        ("s['a'] = s['mlp_outt.1']", "did you mean 'mlp_out.1'"),
        ("s['layer.2'] = x * 0", "'layer.2' is unknown"),
        ("s['a'] = np.concatenate([x[:, :1]] * 9000, 1)", "over 8192 operations"),
        ("y = x @ np.ones((8, 10**5)); s['a'] = sum((y + n) * np.cumsum(x[:, :1], 0) for n in range(50))", "at once"),
        ("s['model'] = x", "one of this model's modules"),
        ("s[1] = s[-1]", "needs 4, which this model computes later"),
        ("s[4] = s['model.norm']", "needs 'model.norm', which this model computes later"),
        ("s['resid_pre.1'] = x * 2", "one site, which the program edits"),
        ("s['a'] = x * np.nan", "holds NaN"),
        ("y = x @ np.ones((8, 2000)); s['a'] = (y[:, None] * y[:, :, None]).sum(1)", "the limits are 1048576 values"),
        ("y = x @ np.ones((8, 10**6)); s['a'] = np.stack([y[:, 0]], 1) + sum([y + n for n in range(6)])", "at once"),
        ("y = x @ np.ones((8, 10**6)); [y := np.tanh(y) for _ in range(300)]; s['a'] = y", "multiply-adds a position"),
        ("s['a'] = programs.moving_average(x @ np.ones((8, 999)), 4000)", "a window of 4000 would hold"),
        ("[x := x + 1 for _ in range(900)]; [s.__setitem__(f'a{n}', x) for n in range(99)]", "over 8192 operations"),
    ],
)
def test_what_does_not_fit_the_model_or_the_limits_is_refused_with_its_cause(code, reason):
    with pytest.raises(ValueError, match=reason):
        BoundProgram(program_of(code), MODEL)


def test_a_capture_pays_once_for_what_scans_share_and_each_time_for_a_repeated_site():
    code = "y = np.tanh(x @ np.ones((8, 10**6))); s['a'] = sum(np.cumsum(y[:, n : n + 1], 0) for n in range(20))"
    program = BoundProgram(program_of(code), MODEL)
    assert compile_capture(MODEL, Capture("a"), program=program).cost < 1.1 * program.formulas[0].cost
    with pytest.raises(ValueError, match="multiply-adds a position"):
        compile_capture(MODEL, Capture(["a"] * 20), program=program)


def test_a_wide_site_that_is_pooled_is_charged_for_its_memory():
    program = BoundProgram(program_of("s['a'] = x[:, None] * x[:, :, None]"), MODEL)
    planes = [
        compile_capture(MODEL, Capture("a", pool=pool), program=program).num_extra_planes for pool in (None, "mean")
    ]
    assert planes == [0, 8]


READ = op.Read((), 1)


@pytest.mark.parametrize(
    ("operations", "reason"),
    [
        ([], "assigns to no site"),
        ([READ, op.Binary((0, 2), "add"), op.Unary((1,), "exp"), op.Write((2,), "a")], "as in a cycle"),
        ([READ, op.Unary((-1,), "exp")], "isn't an earlier one"),
        ([READ, op.Binary((0, 0, 0), "add")], "another number of inputs"),
        ([READ, op.Write((0, 0), "a")], "takes 1 inputs, and has 2"),
        ([READ, op.Reduce((0,), "sum"), op.Reshape((1,), 1, 2, ()), op.Binary((1, 2), "add")], "would mix positions"),
        ([READ, op.Reduce((0,), "sum"), op.Reshape((1,), 1, 2, ()), op.Reduce((2,), "sum")], "which it would mix"),
        ([READ, op.Accumulate((0,), "add"), op.Write((1,), 2)], "an edit can't mix positions"),
        ([op.Read((), 2), op.Write((0,), 1)], "computes later"),
        ([op.Constant((), ONES), op.Write((0,), 1)], "must be computed from the model's sites"),
        ([op.Constant((), np.ones(2**20 + 1)), op.Unary((0,), "exp")], "only be the right side of a product"),
    ],
)
def test_a_malformed_graph_is_refused_with_its_cause(operations, reason):
    with pytest.raises(ValueError, match=reason):
        BoundProgram(Program(operations=operations), MODEL)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"operations": [{"op": "Exec", "inputs": []}]}, "Invalid value 'Exec'"),
        ({"operations": [{"op": "Unembed", "inputs": [], "vocab_size": 9}]}, "Invalid value 'Unembed'"),
        ({"operations": [{"op": "Unary", "inputs": [], "function": "load"}]}, "Invalid enum value 'load'"),
        ({"operations": [{"op": "Take", "inputs": [], "axis": 0, "index": [0]}]}, ">= 1"),
        ({"operations": [{"op": "Read", "inputs": [], "site": 1, "layer": 2}]}, "unknown field `layer`"),
        ({"operations": [{"op": "Read", "inputs": [], "site": 1}] * 2049}, "length <= 2048"),
        ({"function": "import os"}, "Expected `null`"),
    ],
)
def test_a_message_can_hold_only_the_known_operations(fields, reason):
    with pytest.raises(framing.FrameError, match=reason):
        framing.decode(framing.encode(fields), Program)


def _mutate(rng, graph):
    operations = graph["operations"]
    target = rng.choice(operations)
    match rng.randrange(6):
        case 0:
            operations.remove(target)
        case 1:
            target["inputs"] = [rng.randrange(-1, len(operations) + 1) for _ in range(rng.randrange(4))]
        case 2:
            operations[operations.index(target)] = rng.choice(operations) | {"inputs": target["inputs"]}
        case 3:
            place = operations.index(target)
            target["inputs"] = [rng.randrange(max(0, place - 6), max(1, place)) for _ in target["inputs"]]
        case _:
            odd = [
                0,
                1,
                2,
                3,
                -1,
                5,
                2**20,
                2**40,
                None,
                "",
                "logits",
                "a",
                1.5,
                [],
                [0],
                [-1, -1],
                [2, 0],
                {"step": 0},
            ]
            target[rng.choice([name for name in target if name != "op"])] = rng.choice(odd)


def test_a_mutated_graph_is_either_refused_or_runs():
    """Whatever passed and then raised would fail every request of its step."""
    rng, widths, num_run = random.Random(0), {1: 8, "z.1": 8, "mlp_act.2": 20, 3: 8}, 0
    graphs = [
        msgspec.json.decode(msgspec.json.encode(Program(RandomFunction(n, 0, widths)).to_json())) for n in range(40)
    ]
    for _ in range(2500):
        _mutate(rng, graph := copy.deepcopy(rng.choice(graphs)))
        try:
            program = BoundProgram(read_struct(graph, Program), MODEL)
            readout = compile_capture(MODEL, Capture(list(program.widths) or 1), program=program)
        except (ValueError, RequestError):
            continue
        for edit in program.edits(lambda _: [0]):
            given = {at: np.ones((3, read.sites[0].width), "f") for at, read in edit.formula.reads.items()}
            assert edit.formula.run(HOST, given).shape == (3, edit.site.width)
        if not readout.uses_head:
            rows = readout.run(HOST, np.ones((len(readout.format.planes), 3, 8), "f"))
            reader: Reader = readout.reader(None, range(3))
            rows = reader.refine([0, 1, 2], rows)[1] if reader.refine else rows
            assert (rows.shape[::2], rows.dtype) == (readout.format.no_rows.shape[::2], "float32")
        num_run += 1
    assert 200 < num_run < 2000


def test_a_saved_program_is_the_same_program(tmp_path):
    program = Program(RandomFunction(3, 0, {1: 8, 2: 8, 3: 8}), positions=[0, -1])
    program.save(tmp_path / "p.safetensors")
    loaded = Program.load(tmp_path / "p.safetensors")
    assert (loaded.digest, loaded.lines, loaded.positions) == (program.digest, program.lines, [0, -1])


def test_a_file_of_version_1_still_opens():
    (formula,) = BoundProgram(Program.load(ROOT / "tests/released/program_1.safetensors"), MODEL).formulas
    rows = np.arange(24, dtype="f").reshape(3, 8) - 9
    expected = np.cumsum(np.maximum(rows[:, 1::2], 0) @ np.arange(8).reshape(4, 2), axis=0)
    np.testing.assert_equal(formula.run(HOST, {0: rows}, {}), expected)


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        (None, "holds tensors, and no program"),
        ({"version": "2"}, "its version is '2', and this release reads '1'"),
        ({"graph": "{"}, "truncated"),
        ({"graph": "{}"}, "no operation uses its tensor 'weight'"),
        ({"graph": '{"operations": [{"op": "Constant", "inputs": [], "values": "0"}]}'}, "lacks the tensor '0'"),
    ],
)
def test_another_file_is_refused_with_its_cause(tmp_path, metadata, reason):
    save_file(
        {"weight": ONES}, path := tmp_path / "p", metadata and {"format": "omni-program", "version": "1"} | metadata
    )
    with pytest.raises(ProgramError, match=reason):
        Program.load(path)
    path.write_text("def function(sites): ...")
    with pytest.raises(ProgramError, match="can't read the program"):
        Program.load(path)
