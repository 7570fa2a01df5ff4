"""Our Jacobian lens, against TransformerLens's."""

import re

import numpy as np
import pytest
import torch
from transformer_lens.tools.analysis import JacobianLens as TheirLens

from omni import Capture
from omni.interop.jacobian_lens import JacobianLens
from tests.servers import ROOT
from tests.tiny_models import assert_rows_match

TEXTS = ["The quick brown fox jumps over the lazy dog.", "Pack my box.", "Hi"]
SETTINGS = {"corpus": "pangrams", "max_seq_len": 20, "skip_first_positions": 3}


@pytest.fixture(scope="module")
def theirs(local_llama):
    with pytest.warns(UserWarning, match="skipping"):
        return TheirLens.fit(local_llama, TEXTS, dim_batch=64, show_progress=False, **SETTINGS)


@pytest.fixture
def their_file(theirs, tmp_path):
    theirs.save(tmp_path / "lens.pt", dtype=torch.float32)
    return tmp_path / "lens.pt"


def rewritten(path, change):
    stored = torch.load(path)
    change(stored)
    torch.save(stored, path)
    return path


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_each_library_reads_the_others_file(theirs, tmp_path, dtype):
    theirs.save(tmp_path / "theirs.pt", dtype=getattr(torch, dtype))
    expected, ours = TheirLens.load(tmp_path / "theirs.pt"), JacobianLens.load(tmp_path / "theirs.pt")
    JacobianLens(theirs.jacobians, theirs.n_prompts, theirs.metadata).save(tmp_path / "ours.pt", dtype)
    returned = TheirLens.load(tmp_path / "ours.pt")
    assert (ours.num_prompts, ours.metadata) == (returned.n_prompts, returned.metadata) == (2, theirs.metadata)
    assert list(ours.jacobians) == returned.source_layers == [0, 1, 2]
    for block, matrix in expected.jacobians.items():
        assert np.array_equal(ours.jacobians[block], matrix)
        assert torch.equal(returned.jacobians[block], matrix)


def test_the_readout_equals_transformer_lenses(tiny, local_llama, theirs, tmp_path):
    TheirLens(theirs.jacobians, n_prompts=2, d_model=64).save(tmp_path / "bare.pt", dtype=torch.float32)
    program = JacobianLens.load(tmp_path / "bare.pt").program(tiny.info(), blocks=[0, 2])
    tokens = local_llama.to_tokens(TEXTS[0])
    capture = Capture(["jacobian.0", "jacobian.2"], lens=5)
    hidden = tiny.generate(tokens[0].tolist(), max_tokens=0, program=program, capture=capture).hidden
    expected = theirs.readout(local_llama, tokens, top_k=5, return_full_logits=True)
    for block in 0, 2:
        rows = hidden[f"jacobian.{block}"]
        assert np.array_equal(rows[:, :5], expected.lens_topk_indices[block])
        assert_rows_match(rows[:, 5:10], expected.lens_logits[block].softmax(-1).topk(5).values)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_is_refused_and_never_run(their_file, tmp_path):
    rewritten(their_file, lambda stored: stored["metadata"].update(corpus=Trap(tmp_path / "ran")))
    with pytest.raises(ValueError, match="pickled code"):
        JacobianLens.load(their_file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda stored: stored.update(bias=torch.zeros(64)), "unknown field `bias`"),
        (lambda stored: stored.pop("J"), "missing required field `J`"),
        (lambda stored: stored.update(jacobian_sum=stored.pop("J")), "checkpoint"),
        (lambda stored: stored.update(source_layers=[0, 1]), r"source_layers are \[0, 1\]"),
        (lambda stored: stored.update(d_model=32), r"J\[0\].*32 by 32"),
        (lambda stored: stored["J"][1].fill_(torch.nan), "block 1 holds NaN"),
        (lambda stored: stored["metadata"].update(estimator="other"), "estimator is 'other'"),
        (lambda stored: stored["metadata"].update(hook_convention="blocks.{layer}.hook_in"), "hook_convention"),
        (lambda stored: stored["metadata"]["processing"].update(compatibility_mode=True), "processing"),
        (lambda stored: stored["metadata"].update(model_name=3), "model_name"),
        (lambda stored: stored["metadata"].update(centred=True), "'centred'"),
    ],
)
def test_a_file_that_is_not_followed_is_refused_by_name(their_file, change, named):
    with pytest.raises(ValueError, match=named):
        JacobianLens.load(rewritten(their_file, change))


def test_a_cut_file_is_refused(their_file):
    their_file.write_bytes(their_file.read_bytes()[:1000])
    with pytest.raises(ValueError, match="damaged"):
        JacobianLens.load(their_file)


def test_a_listed_note_is_kept(their_file):
    rewritten(their_file, lambda stored: stored["metadata"].update(author="me"))
    assert JacobianLens.load(their_file, notes=["author"]).metadata["author"] == "me"


def test_a_lens_that_its_file_could_not_hold_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="block 0 is too large for float16"):
        JacobianLens({0: np.eye(4) * 1e6}).save(tmp_path / "lens.pt")
    with pytest.raises(ValueError, match="plain data"):
        JacobianLens({0: np.eye(4)}, metadata={"corpus": object()}).save(tmp_path / "lens.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("lens", "blocks", "named"),
    [
        (JacobianLens({0: np.eye(32)}), None, "32 wide"),
        (JacobianLens({3: np.eye(64)}), None, r"\[3\].*0 to 2"),
        (JacobianLens({0: np.eye(64)}), [1], "no block 1"),
        (JacobianLens({0: np.eye(64)}, metadata={"target_layer": 2}), None, "leads to block 2"),
        (JacobianLens({0: np.eye(64)}, metadata={"model_name": "gpt2"}), None, "model_name 'gpt2'"),
    ],
)
def test_a_lens_of_another_model_is_refused(tiny, lens, blocks, named):
    with pytest.raises(ValueError, match=named):
        lens.program(tiny.info(), blocks)


def test_the_fit_equals_transformer_lenses(tiny, local_llama, theirs, tmp_path):
    with pytest.warns(UserWarning, match="prompt 2 is left out"):
        ours = JacobianLens.fit(tiny, (local_llama.to_tokens(text)[0] for text in TEXTS), **SETTINGS)
    assert (ours.num_prompts, list(ours.jacobians)) == (theirs.n_prompts, theirs.source_layers)
    for block, matrix in theirs.jacobians.items():
        assert_rows_match(ours.jacobians[block], matrix)
    assert ours.metadata.items() <= theirs.metadata.items()
    ours.save(tmp_path / "lens.pt")
    TheirLens.load(tmp_path / "lens.pt").validate_model(local_llama)


@pytest.mark.filterwarnings("ignore:prompt 0 is left out")
@pytest.mark.parametrize(
    ("settings", "named"),
    [({"blocks": [3]}, "0 to 2"), ({"skip_first_positions": 127}, "is 127"), ({}, "no prompt has the 18 tokens")],
)
def test_a_fit_that_has_nothing_to_average_is_refused(tiny, settings, named):
    with pytest.raises(ValueError, match=named):
        JacobianLens.fit(tiny, ["Too short"], corpus="none", **settings)


def test_the_pages_example_runs(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs/transformer-lens.md").read_text().partition("## The Jacobian lens")[2], {}
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code.replace("8", "2").replace("tcp://127.0.0.1:5555", tiny.address), names)  # the tiny model has no block 8
    names["client"].close()
    assert names["rows"].shape == (1, 11)
