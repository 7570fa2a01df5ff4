"""The package as users get it, run from outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from tests.servers import ROOT


def test_omni_run_works_from_a_wheel(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert "omni/http/lens.html" in zipfile.ZipFile(wheel).namelist()
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    # The dependencies are borrowed. A folder named in a .pth file doesn't bring along its editable installs.
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import scheduling; print(scheduling.__file__)").startswith(str(packages))

    shown = run(tmp_path / "env/bin/omni", "run", "Hello", "--layers", "0,15,final", "--max-tokens", "4")
    assert shown.splitlines()[-3:] == [f"layer {layer}: (4, 576) float32" for layer in (0, 15, "final")]
