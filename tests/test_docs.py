import inspect
import re
from importlib import import_module

import numpy as np
import pytest
import torch

import omni
import omni.data
import omni.pipeline
import omni.testing
import scheduling
from docs import tables
from omni.config import ServerConfig
from omni.harvest.formats.shards import States
from omni.program.traced import FUNCTIONS
from omni.transport.info import Info
from omni.transport.keys import Keyring
from omni.transport.messages import Stats
from tests.servers import ROOT
from tests.tiny_models import assert_rows_match

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def python_blocks(name):
    return re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)


@pytest.fixture
def shared_engine(smollm, monkeypatch):
    """A page's `Engine` becomes a client of the shared server, unless it has settings of its own."""
    engine = omni.Engine

    def connect(model, **settings):
        assert model == smollm.info().model
        return engine(model, device="cpu", **settings) if settings else omni.Client(smollm.address)

    monkeypatch.setattr(omni, "Engine", connect)


def test_the_tutorial_prints_what_it_shows_and_draws_its_pictures(shared_engine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    page, names = (ROOT / "docs/tutorial.md").read_text(), {}
    for code, shown in re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", page, re.DOTALL):
        exec(code, names)
        assert capsys.readouterr().out == shown
    assert {path.name for path in tmp_path.glob("*.png")} == set(re.findall(r"\]\((\w+\.png)\)", page))


def test_the_interpretability_guide_runs(shared_engine, capsys):
    names = {}
    exec("".join(python_blocks("docs/guides/interpretability.md")), names)
    assert len(set(names["effects"])) == names["num_heads"]
    assert capsys.readouterr().out == " Paris\n"


def test_the_page_on_gradients_runs(shared_engine):
    exec(*python_blocks("docs/gradients.md"), {})


def test_the_page_on_classifiers_runs():
    exec(*python_blocks("docs/classifiers.md"), {})


def test_the_page_on_teams_has_a_file_of_keys_that_is_read(tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/teams.md").read_text(), re.DOTALL)
    (tmp_path / "keys.yaml").write_text(text)
    assert Keyring(ServerConfig(api_keys=str(tmp_path / "keys.yaml"))).find(b"replace-with-another").weight == 3


def test_the_training_guides_data_set_gives_every_row(smollm):
    (code,) = (each for each in python_blocks("docs/guides/training.md") if "StateDataset" in each)
    code = code.replace("tcp://127.0.0.1:5555", smollm.address).replace("range(200)", "range(40)")
    names = {"counts": []}
    exec(code.replace("    dataset.advance", "    counts.append(len(rows))\n    dataset.advance"), names)
    assert sum(names["counts"]) == sum(len(smollm.tokenize(text)) - 1 for text in names["texts"])


def test_the_page_on_programs_runs_and_lists_every_function_that_can_be_traced(shared_engine):
    exec("".join(python_blocks("docs/programs.md")), {})
    spelled_otherwise = {"negative", "positive", "absolute", "subtract", "divide", "floor_divide", "remainder", "power"}
    spelled_otherwise |= {"float_power", "matmul", "invert", "amax", "amin", "vector_norm", "ndim"}
    named = {
        name.partition(".")[0] for name in FUNCTIONS if not re.match("greater|less|(not_)?equal|logical|bitwise", name)
    }
    assert named - set(re.findall(r"\w+", (ROOT / "docs/programs.md").read_text())) <= spelled_otherwise


def test_the_reference_lists_every_public_name_and_each_has_a_docstring():
    public = {
        getattr(package, name) for package in (omni, omni.data, omni.pipeline, scheduling) for name in package.__all__
    }
    public |= {
        thing
        for name, thing in vars(omni.testing).items()
        if not name.startswith("_") and inspect.getmodule(thing) is omni.testing
    }
    public |= {Info, Stats, States}
    entries = re.findall(r"^::: (\S+)\.(\w+)$", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    assert {getattr(import_module(package), name) for package, name in entries} == public
    # A dataclass with no docstring gets its signature for one.
    assert [each for each in public if not each.__doc__ or each.__doc__.startswith(f"{each.__name__}(")] == []


def test_the_tables_of_options_are_those_of_the_code():
    page = tables.PAGE.read_text()
    assert [each.name for each in tables.tables() if f"-->\n\n{each}" not in page] == [], "run python -m docs.tables"


def test_the_contributors_guide_names_files_and_targets_that_exist():
    page = (ROOT / "CONTRIBUTING.md").read_text()
    paths = set(re.findall(r"`([\w.]+/[\w./]*)`", page)) - {"build/site"}
    assert [path for path in paths if not (ROOT / path).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"`make ([\w-]+)`", page)) == set(targets)


def test_the_example_without_a_server_runs():
    exec(python_blocks("docs/python.md")[-1], {})


def test_every_error_is_exported_and_documented():
    page = (ROOT / "docs/python.md").read_text()
    for name in (name for name in vars(omni.errors) if name.endswith("Error")):
        assert name in omni.__all__
        assert f"| `{name}` |" in page


def test_the_readmes_examples_run(smollm, capsys):
    streaming, program = (each.replace("tcp://127.0.0.1:5555", smollm.address) for each in python_blocks("README.md"))
    exec(streaming, {})
    assert "Paris" in capsys.readouterr().out
    exec(program, names := {})
    assert "Paris" not in capsys.readouterr().out
    [likeliest] = smollm.generate("The capital of France is", max_tokens=1, logprobs=0).logprobs[0].values()
    assert names["reply"].hidden["top"][4, 0] == pytest.approx(np.exp(likeliest), rel=1e-3)


def test_layers_are_numbered_against_transformers_as_the_readme_says(tiny, tiny_reference):
    hidden = tiny.generate([1, 2, 3], max_tokens=0, capture=omni.Capture([0, 1, 2, 3, 4, "final"])).hidden
    with torch.no_grad():
        *entering, last = tiny_reference.model(torch.tensor([[1, 2, 3]]), output_hidden_states=True).hidden_states
    for layer, rows in [*enumerate(entering), ("final", last)]:
        assert_rows_match(hidden[layer], rows[0])
    assert not np.allclose(hidden[4], last[0], atol=0.01)


def test_the_trace_of_a_request_names_functions_that_exist():
    rows = re.findall(r"^\| \d+ \|.*?\| `(\S+\.py)`, `(\w+)\.(\w+)`", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert len(rows) > 10
    for path, owner, name in rows:
        module = ("" if path.startswith("scheduling") else "omni.") + path.removesuffix(".py").replace("/", ".")
        assert hasattr(getattr(import_module(module), owner), name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
