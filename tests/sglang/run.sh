#!/usr/bin/env bash
# Runs these tests against real SGLang on the CPU, installing it first if need be. Arguments go to pytest.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
cd "$here/../.."
"$here/install.sh" .venv-sglang
# The install compiles nothing, so let the first start keep the bytecode of the few packages that it imports.
unset PYTHONDONTWRITEBYTECODE
PYTHONPATH="$here/shims" exec .venv-sglang/bin/python -m pytest -o addopts="-ra --import-mode=importlib" "$here" "$@"
