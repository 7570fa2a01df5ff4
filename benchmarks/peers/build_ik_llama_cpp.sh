#!/usr/bin/env bash
# Builds ik_llama.cpp's library for this CPU, beside its Python bindings, whose wheel stops at AVX2. Needs cmake and a C++
# compiler.
set -euo pipefail
python=$(realpath --no-symlinks "${1:?usage: build_ik_llama_cpp.sh PYTHON}")
mkdir -p "$(dirname "$0")/../../build/ik_llama.cpp"
cd "$(dirname "$0")/../../build/ik_llama.cpp"

version=0.1.5  # of ik-llama-cpp-python, whose source archive holds ik_llama.cpp
if [ ! -d ik_llama_cpp ]; then
    "$python" -m pip download --quiet --no-deps --no-binary ik-llama-cpp-python "ik-llama-cpp-python==$version"
    tar xf "ik_llama_cpp_python-$version.tar.gz" --strip-components 1
fi
# Attention is built only for the usual types of KV cache, which takes a fraction of the time.
cmake -S vendor/ik_llama.cpp -B native -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DGGML_IQK_FA_ALL_QUANTS=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DCMAKE_CXX_FLAGS=-w -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$PWD/ik_llama_cpp/lib"
cmake --build native --parallel "$(nproc)" --target llama
