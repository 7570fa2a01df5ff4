"""Serves a tiny model of every causal type that SGLang has, and compares each layer and site with transformers.

Without a GPU, run it in the environment that tests/sglang/install.sh builds:
    PYTHONPATH=tests/sglang/shims .venv-sglang/bin/python -m benchmarks sglang-census 2>sglang.log
"""

import re
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as ARCHITECTURES

from benchmarks.reporting import outcomes, quiet_transformers
from omni import LaunchError, OmniError, RequestError
from omni.program.sites import KINDS
from tests.model_types import MODEL_TYPES, VARIANTS
from tests.sglang.models import save_as_published, try_on_sglang


def known_to_sglang() -> list[str]:
    """From its source, since a model that needs its compiled kernels can't be imported without them."""
    (package,) = find_spec("sglang").submodule_search_locations
    source = "".join(path.read_text() for path in Path(package, "srt/models").rglob("*.py"))
    classes = set(re.findall(r"^class (\w+)", source, re.MULTILINE))
    return [name for name in (*MODEL_TYPES, *VARIANTS) if ARCHITECTURES[name.partition(":")[0]] in classes]


def try_type(name: str, folder: Path, tp: int) -> tuple[str, str]:
    """The outcome, and its cause or the kinds of site that are offered."""
    try:
        save_as_published(name, folder)
    except Exception as error:
        return "not built", repr(error)
    try:
        trial = try_on_sglang(name, folder, tp=tp)
    except LaunchError as error:
        return "refused" if "--backend native" in str(error) else "SGLang doesn't start", str(error)
    except RequestError as error:
        return "starts, and refuses part of the trial", str(error)
    except OmniError as error:
        return "SGLang fails", repr(error)
    except AssertionError as error:
        return "WRONG", repr(error)
    return "right", " ".join(kind for kind in (*KINDS, "attention") if kind in trial.site_kinds)


def main(
    types: Annotated[
        list[str] | None, typer.Argument(help="Types, or variants such as olmo:clipped. Default: all.")
    ] = None,
    tp: int = 1,
) -> None:
    quiet_transformers()
    found = {}
    for name in types or known_to_sglang():
        print(f"\n== {name}", file=sys.stderr, flush=True)  # SGLang's own account of a failure follows there
        with tempfile.TemporaryDirectory() as folder:
            found[name], cause = try_type(name, Path(folder), tp)
        print(f"{name}: {found[name]} {' '.join(cause.split())[:300]}", flush=True)
    print(f"\n{outcomes('types', found.items())}")
    sys.exit("WRONG" in found.values())
