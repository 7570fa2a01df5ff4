"""Serves a tiny model of every causal type that SGLang has, and compares each layer and site with transformers.

Without a GPU, run it in the environment that tests/sglang/install.sh builds:
    PYTHONPATH=tests/sglang/shims .venv-sglang/bin/python -m benchmarks.sglang_models 2>sglang.log
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as ARCHITECTURES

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="types, or variants such as olmo:clipped. Default: all")
    parser.add_argument("--tp", type=int, default=1)
    arguments, outcomes = parser.parse_args(), defaultdict(list)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in arguments.types or known_to_sglang():
        print(f"\n== {name}", file=sys.stderr, flush=True)  # SGLang's own account of a failure follows there
        with tempfile.TemporaryDirectory() as folder:
            outcome, cause = try_type(name, Path(folder), arguments.tp)
        print(f"{name}: {outcome} {' '.join(cause.split())[:300]}", flush=True)
        outcomes[outcome].append(name)
    print("\n| outcome | count | types |\n| --- | --- | --- |")
    for outcome, names in outcomes.items():
        print(f"| {outcome} | {len(names)} | {', '.join(names)} |")
    raise SystemExit(bool(outcomes["WRONG"]))


if __name__ == "__main__":
    main()
