import pytest
import torch
from torch import bfloat16, float16, float32

from omni.gguf.tensors import BLOCK_TYPES
from omni.kernels.cuda import CudaKernels
from omni.kernels.cuda.coded import ROWS_OF_EACH_TILING
from omni.kernels.interface import AttentionSpec
from omni.kernels.schemes import FP4_LEVELS, Scheme
from tests.kernels import triton_checks as checks
from tests.kernels.triton_model_check import check_qwen3
from tests.kernels.triton_planted import run_every_operation, serve_with_a_wrong_kernel
from tests.kernels.triton_worker import start_workers

pytestmark = pytest.mark.slow

every_dtype = pytest.mark.parametrize("dtype", [bfloat16, float16, float32], ids=str)


def heads(num_heads, num_kv_heads, head_dim, **options):
    return AttentionSpec(num_heads, num_kv_heads, head_dim, head_dim**-0.5, **options)


LLAMA_8B = heads(32, 8, 128)
# A sequence is (cached positions, new rows).
MIXED = [(0, 1), (0, 19), (140, 1), (70, 18), (15, 1)]
ATTENTION_CASES = {
    "mixed bfloat16": (bfloat16, heads(4, 1, 128), "normed", MIXED),
    "mixed float16": (float16, heads(2, 2, 64), "plain", [(0, 2), (70, 1), (60, 9)]),
    "mixed float32": (float32, heads(4, 2, 32), "normed", [(0, 17), (40, 1), (15, 2)]),
    "decode at page and tile edges": (float16, heads(2, 1, 64), "plain", [(n, 1) for n in (0, 15, 16, 63, 64, 128)]),
    "decode with several tiles a split": (float32, heads(2, 1, 16), "plain", [(600, 1)]),
    "group of 7 straddles tiles": (float32, heads(14, 2, 16), "keys normed", [(3, 5), (20, 1), (0, 3)]),
    "group wider than a tile": (float32, heads(20, 1, 16), "plain", [(20, 1), (5, 2)]),
    "window": (float32, heads(1, 1, 16, window=21), "plain", [(100, 1), (50, 20), (3, 1)]),
    "window narrower than a tile": (float16, heads(1, 1, 256, window=3), "plain", [(5, 40), (70, 1)]),
    "softcap": (float32, heads(2, 1, 16, softcap=1.5), "plain", [(30, 1), (10, 9)]),
    "head_dim 80": (bfloat16, heads(2, 1, 80), "normed", [(70, 1), (9, 9)]),
    "head_dim 256": (float32, heads(2, 1, 256), "normed", [(20, 1), (9, 3)]),
    "odd head_dim and no rotary": (float32, heads(2, 2, 7), None, [(20, 1), (9, 3)]),
    # Too many to split, and more than the prefill launch searches at once. Empty ones are quick to interpret.
    "many sequences": (float32, heads(2, 1, 16), None, [(40, 1), (2, 9), *[(0, 0)] * 255, (7, 10), (17, 1)]),
}
SCHEMES = {name: kind.scheme for name, kind in BLOCK_TYPES.items()} | {
    "GPTQ": Scheme(4, 128, float16, "zeros"),
    "GPTQ at 3 bits": Scheme(3, 64, float16, "zeros"),
    "one scale an output": Scheme(8, 256, float32),
    "FP8": Scheme(8, 128, float32, is_fp8=True),
    "NVFP4": Scheme(4, 16, bfloat16, levels=FP4_LEVELS, outer_size=256),
}


@pytest.fixture(scope="module")
def interpreter():
    with start_workers(1, TRITON_INTERPRET="1") as worker:
        yield lambda check, *args: worker.submit(check, "cpu", *args).result()


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    if request.param == "gpu":
        return lambda check, *args: check("cuda", *args)
    return request.getfixturevalue("interpreter")


@every_dtype
def test_a_value_that_overflows_spoils_no_earlier_row(run, dtype):
    run(checks.check_overflowed_value, dtype, heads(2, 1, 16))


@every_dtype
def test_linear_matches_torch(run, dtype):
    run(checks.check_linear, dtype)


@every_dtype
@pytest.mark.parametrize("width", [50, 1100])
def test_gated_linear_matches_torch(run, dtype, width):
    run(checks.check_gated_linear, dtype, width)


@every_dtype
@pytest.mark.parametrize("width", [100, 4096])
def test_add_rms_norm_matches_torch(run, dtype, width):
    run(checks.check_add_rms_norm, dtype, width)


@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_attention_matches_torch(run, case):
    run(checks.check_attention, *ATTENTION_CASES[case])


@pytest.mark.parametrize(
    ("dtype", "counts", "is_transposed"),
    [(bfloat16, [0, 65, 1, 0, 64, 0], False), (float16, [1, 0, 1], True), (float32, [17, 0, 0, 3], False)],
    ids=str,
)
def test_grouped_product_matches_torch(run, dtype, counts, is_transposed):
    run(checks.check_grouped_product, dtype, counts, is_transposed)


@pytest.mark.parametrize("name", SCHEMES)
def test_coded_product_matches_the_widened_weights(run, name):
    run(checks.check_coded_product, float16, SCHEMES[name], 40, 768, [3])


@every_dtype
@pytest.mark.parametrize("name", ["GPTQ", "Q5_1"])
def test_coded_product_takes_any_rows_and_shuffled_inputs_that_fill_no_tile(run, dtype, name):
    run(checks.check_coded_product, dtype, SCHEMES[name], 20, 96, ROWS_OF_EACH_TILING, True)


@pytest.mark.parametrize(("name", "counts"), [("MXFP4", [0, 17, 1, 0]), ("FP8", [70, 0, 3])], ids=str)
def test_coded_experts_match_the_widened_weights(run, name, counts):
    run(checks.check_coded_experts, bfloat16, SCHEMES[name], counts)


@every_dtype
def test_steer_matches_torch(run, dtype):
    run(checks.check_steer, dtype)


def test_every_kernel_passes_the_self_check(run):
    in_use, faults = run(run_every_operation, bfloat16, heads(2, 1, 64))
    assert faults == [] and len(in_use) == 8 and "plain" not in in_use.values()


def test_the_self_check_replaces_a_planted_wrong_kernel(run, tmp_path):
    in_use, (fault,) = run(serve_with_a_wrong_kernel, tmp_path)
    others = dict.fromkeys(("add_rms_norm", "rotate_and_cache", "paged_attention"), "triton")
    assert in_use == others | {"silu_mul": "plain"}
    assert fault.startswith("silu_mul by triton differs from plain torch")


def test_qwen3_matches_transformers_at_every_layer(run, tmp_path):
    run(check_qwen3, tmp_path)


def test_oversized_heads_are_refused():
    with pytest.raises(ValueError, match=r"head_dim 512 .* up to 256"):
        CudaKernels(torch.device("cpu"), bfloat16).allocate_cache(1, heads(1, 1, 512))


def test_strided_residual_is_refused():
    with pytest.raises(ValueError, match=r"strides \(1, 4\)"):
        CudaKernels(torch.device("cpu"), float32).add_rms_norm(torch.ones(8, 4).T, None, torch.ones(8), 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sequences",
    [[(4000, 1)], [*[(4 * n, 1) for n in range(255)], (48, 2000)]],
    ids=["one long decode", "full mixed batch"],
)
def test_attention_matches_torch_at_full_size(sequences):
    checks.check_attention("cuda", bfloat16, LLAMA_8B, "plain", sequences)


@pytest.mark.gpu
def test_attention_reaches_pages_past_32_bit_offsets():
    checks.check_attention("cuda", bfloat16, LLAMA_8B, "plain", MIXED, first_block=2**31 // (8 * 16 * 128))


@pytest.mark.gpu
@pytest.mark.parametrize("query_lens", [[1], [1] * 64, [1, 40, 1]], ids=["split", "unsplit", "mixed"])
def test_attention_graph_replays_with_other_context_lengths(query_lens):
    captured = [(0, rows) for rows in query_lens]
    replays = [[(cached + 3 * index, rows) for index, rows in enumerate(query_lens)] for cached in (2500, 5, 300)]
    checks.check_attention_replay("cuda", bfloat16, LLAMA_8B, captured, replays)


@pytest.mark.gpu
def test_feed_forward_graph_replays_with_other_rows():
    checks.check_feed_forward_replay("cuda", bfloat16)
