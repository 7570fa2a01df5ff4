#!/usr/bin/env bash
# Measures every figure in docs/performance.md, one benchmark after another, and goes on past any that fails.
# Usage: run_all.sh PYTHON [DRAFT_FOLDER]. docs/drafts.md shows how to train a draft.
set -uo pipefail
python=$(realpath --no-symlinks "${1:?usage: run_all.sh PYTHON [DRAFT_FOLDER]}")
draft=${2:+$(realpath "$2")}
cd "$(dirname "$0")/.."
failed=()

measure() {
    local started=$SECONDS
    echo "== $*"
    "${interpreter:-$python}" -m "benchmarks.$1" "${@:2}" || failed+=("$*")
    echo "== $1 took $((SECONDS - started)) s"
}

measure compare --precision 16-bit --out build/16-bit.json
measure chart build/16-bit.json build/speed.png
measure compare --precision 8-bit
measure compare --precision 4-bit
measure serving --rounds 2
measure neighbours
measure drafts --drafts ngram ${draft:+"$draft"} --rounds 1
measure realtime --rounds 2
measure host_overhead
measure token_cost
measure launch_cost
measure soak
measure profile_cpu prefix --rounds 3
measure cpu_kernels --rounds 3
measure adapter_overhead --rounds 3
measure trainers
measure voice_latency --chunks 60
measure http_overhead --rounds 3
measure guided_overhead --rounds 2
measure harvest_overhead --rounds 2
measure site_overhead --rounds 3
measure program_overhead --rounds 3
measure patching --rounds 1
measure gradients
measure shared_image --rounds 1
measure repeated_image --rounds 2 --longest-edge 512
measure qwen3_omni --rounds 2
measure transcription --rounds 3 --bfloat16
measure first_audio .
measure speaking
measure judges
measure teams
measure teams --only first_token --max-num-seqs 256 --rounds 1
measure families --models qwen3_5_text qwen3_moe
measure families --models smollm2 --rounds 9
for bits in 16 8 4; do measure compare --large --precision $bits-bit --systems omni-serve ik_llama.cpp OpenVINO; done
measure launch_cost build/random-1b --settings '{"quantize": "int4", "implementation": "batched"}' --rounds 1
interpreter=.venv-sglang/bin/python PYTHONPATH=tests/sglang/shims measure sglang_overhead --requests 8 --rounds 1
measure quantized

[ ${#failed[@]} = 0 ] || { printf 'failed: %s\n' "${failed[@]}"; exit 1; }
