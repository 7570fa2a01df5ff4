import re

import pytest

import omni
from tests.servers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(name):
    return re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)


def test_the_example_without_a_server_runs():
    exec(python_blocks("docs/python.md")[-1], {})


def test_every_error_is_exported_and_documented():
    page = (ROOT / "docs/python.md").read_text()
    for name in (name for name in vars(omni.errors) if name.endswith("Error")):
        assert name in omni.__all__
        assert f"| `{name}` |" in page


def test_the_readmes_example_runs(smollm, capsys):
    exec(python_blocks("README.md")[0].replace("tcp://127.0.0.1:5555", smollm.address), {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
