#!/usr/bin/env bash
# Builds llama.cpp's programs for this CPU. Packaged builds use only old instruction sets, and would make an unfairly
# slow peer. Needs cmake and a C++ compiler.
set -euo pipefail
python=$(realpath --no-symlinks "${1:?usage: build_llama_cpp.sh PYTHON}")
"$(dirname "$0")/../../tests/fetch_llama_cpp.sh" "$python"
cd "$(dirname "$0")/../../build/llama.cpp"

if [ ! -x bin/llama-perplexity ]; then
    cmake -S "$(readlink source)" -B . -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
    cmake --build . --parallel "$(nproc)" --target llama-server llama-quantize llama-perplexity
fi
[ -d converter ] || "$python" -m pip install --quiet --target converter sentencepiece requests
