"""The package as users get it, run from outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.servers import ROOT

pytestmark = pytest.mark.slow


def wheel_in(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url_in(folder):
    """Of a repository that holds what git would track here, whether or not it is committed yet."""
    git = ["git", "--git-dir", folder / "omni.git", "--work-tree", ROOT, "-c", "user.name=test", "-c", "user.email="]
    subprocess.run(["git", "init", "--quiet", "--bare", folder / "omni.git"], check=True)
    subprocess.run([*git, "add", "--all"], check=True, cwd=ROOT)
    subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "--message", "test"], check=True, cwd=ROOT)
    return f"git+{(folder / 'omni.git').as_uri()}"


def installed_files(folder):
    files = [path for name in ("omni", "scheduling") for path in (folder / name).rglob("*") if path.is_file()]
    return {path.relative_to(folder): path.read_bytes() for path in files if "__pycache__" not in path.parts}


@pytest.mark.parametrize("package_in", [wheel_in, git_url_in])
def test_an_install_has_every_source_file_and_page_and_streams_states(tmp_path, package_in):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    # The dependencies are borrowed. A folder named in a .pth file doesn't bring along its editable installs.
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package_in(tmp_path))
    assert installed_files(packages) == installed_files(ROOT)
    assert run(python, "-c", "import scheduling; print(scheduling.__file__)").startswith(str(packages))

    shown = run(tmp_path / "env/bin/omni", "run", "Hello", "--layers", "0,15,final", "--max-tokens", "4")
    assert shown.splitlines()[-3:] == [f"layer {layer}: (4, 576) float32" for layer in (0, 15, "final")]


CLIENT_PROGRAM = """
import importlib.util, sys
import omni

assert not any(map(importlib.util.find_spec, ["torch", "transformers", "omni.server"]))
with omni.Client(sys.argv[1]) as client:
    capture = omni.Capture([1], dtype="bfloat16")
    chunks = client.stream([1, 2, 3], max_tokens=4, ignore_eos=True, capture=capture)
    print(sum(len(chunk.hidden[1]) for chunk in chunks))
    capped = omni.programs.cap(2, [1.0] * 64, high=0)
    result = client.generate([1, 2, 3], max_tokens=4, program=capped, capture=omni.Capture([2, "along"]))
    assert result.hidden["along"].max() > 0.01 > result.hidden[2].sum(axis=1).max()
print(len(omni.load_states(sys.argv[2])[0].positions) > 0)
try:
    omni.Engine()
except omni.LaunchError as error:
    print(error)
"""


def test_the_client_alone_streams_states_sends_a_program_and_opens_a_harvest(tmp_path, tiny):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    install = ["install", "--quiet", "--constraint", ROOT / "constraints.txt", ROOT / "client"]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
    harvest = ROOT / "tests/released/data/replies"
    command = [python, "-I", "-c", CLIENT_PROGRAM, tiny.address, harvest]
    num_rows, has_rows, refusal = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert (num_rows, has_rows) == ("6", "True")
    assert "only the client is installed" in refusal
    assert sum(path.lstat().st_size for path in (tmp_path / "env").rglob("*")) < 100e6
