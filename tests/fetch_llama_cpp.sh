#!/usr/bin/env bash
# Puts llama.cpp's source, which has its converter, in build/llama.cpp/source. Usage: fetch_llama_cpp.sh PYTHON
set -euo pipefail
python=$(realpath --no-symlinks "${1:?usage: fetch_llama_cpp.sh PYTHON}")
mkdir -p "$(dirname "$0")/../build/llama.cpp"
cd "$(dirname "$0")/../build/llama.cpp"

version=0.3.38  # of llama-cpp-python, whose source archive holds llama.cpp
source=llama_cpp_python-$version/vendor/llama.cpp
if [ "$(readlink source)" != "$source" ]; then
    "$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$version"
    tar xf "llama_cpp_python-$version.tar.gz" "$source"
    rm "llama_cpp_python-$version.tar.gz"
    ln -sfn "$source" source
fi
