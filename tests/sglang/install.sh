#!/usr/bin/env bash
# Builds a virtual environment (about 2 GB) in which real SGLang runs without a GPU, with this project in it.
# Usage: install.sh DIR. Running it again does only what the changed inputs call for.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
project=$(realpath "$here/../..")
venv=$(realpath -m "${1:?usage: install.sh DIR}")

# install_if_changed STAMP_NAME INPUT_FILE PIP_ARGUMENTS...
install_if_changed() {
    local stamp="$venv/.installed-$1" input=$2
    shift 2
    if ! cmp -s "$input" "$stamp"; then
        "$venv/bin/python" -m pip install --quiet --no-compile "$@"
        cp "$input" "$stamp"
    fi
}

[ -x "$venv/bin/python" ] || python3 -m venv "$venv"
install_if_changed dependencies "$here/requirements.txt" -r "$here/requirements.txt"
install_if_changed sglang "$here/requirements-no-deps.txt" --no-deps -r "$here/requirements-no-deps.txt"
# The project's own dependencies, but for two that are there already, without the packages that they ask for.
python3 - "$project/pyproject.toml" >"$venv/project-requirements.txt" <<'PYTHON'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    names = tomllib.load(file)["project"]["dependencies"]
print(*(name for name in names if not name.startswith(("torchvision", "xgrammar"))), sep="\n")
PYTHON
install_if_changed project-dependencies "$venv/project-requirements.txt" \
    -r "$venv/project-requirements.txt" -c "$here/requirements.txt"
# SGLang finds the plugin through an entry point, which only an install registers.
install_if_changed project "$project/pyproject.toml" --no-deps --editable "$project"
