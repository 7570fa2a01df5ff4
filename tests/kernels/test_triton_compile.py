from functools import partial

import pytest
import torch

from omni.kernels.cuda.coded import ROWS_OF_EACH_TILING
from omni.kernels.interface import AttentionSpec
from tests.kernels.test_triton_parity import SCHEMES
from tests.kernels.triton_compiler import compile_each, compile_layer, run_coded
from tests.kernels.triton_worker import start_workers

pytestmark = pytest.mark.slow

# What one block may have on the smallest GPUs with bfloat16 (sm_86, sm_89). An H100 allows 227 KiB.
SHARED_BYTES = 99 * 1024
WIDE_HEADS = AttentionSpec(8, 4, 256, 256**-0.5, window=4096, softcap=50.0)
# dtype, attention, hidden size, feed-forward size, whether heads are normed
MODELS = {
    "Qwen3-0.6B": (torch.bfloat16, AttentionSpec(16, 8, 128, 128**-0.5), 1024, 3072, True),
    "Llama-3.1-8B": (torch.bfloat16, AttentionSpec(32, 8, 128, 128**-0.5), 4096, 14336, False),
    "float16 head_dim 256": (torch.float16, WIDE_HEADS, 2304, 9216, False),
    "float32 head_dim 256": (torch.float32, WIDE_HEADS, 2304, 9216, True),
}
# Rows of each sequence, width of the block tables, and the elements by which the metadata is off alignment. Triton
# would by default specialise on integers that are 1 or a multiple of 16, and on aligned pointers.
BATCHES = [
    ([1, 9], 33, 0),
    ([1], 1, 1),
    ([1] * 3, 16, 2),
    ([1] * 48, 17, 0),
    ([2048], 128, 3),
    ([1] * 255 + [2000], 512, 4),
]
TARGETS = [*((90, name) for name in MODELS), (80, "Llama-3.1-8B"), (80, "float16 head_dim 256")]  # H100 and A100


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with start_workers(2, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton"))) as workers:
        yield workers


@pytest.fixture(scope="module")
def compilations(workers):
    return {(sm, name): workers.submit(compile_layer, sm, *MODELS[name], BATCHES) for sm, name in TARGETS}


@pytest.fixture(params=TARGETS, ids=lambda target: "sm_{} {}".format(*target))
def target(request):
    return request.param


@pytest.fixture
def binaries_by_batch(compilations, target):
    return compilations[target].result()


def test_every_kernel_compiles_and_fits(binaries_by_batch, target):
    binaries = binaries_by_batch[0]
    names = {
        "_rotate_and_cache",
        "_attend",
        "_merge_splits",
        "_add_rms_norm",
        "_silu_mul",
        "_grouped_product",
        "_steer",
    }
    assert {binary.name for binary in binaries} == names
    for binary in binaries:
        assert f".target sm_{target[0]}" in binary.ptx
        assert binary.shared_bytes <= SHARED_BYTES, binary.name
        assert binary.stack_bytes <= 64, f"{binary.name} spills registers"


def test_one_mixed_batch_compiles_all_that_later_batches_need(binaries_by_batch):
    assert [binary.name for binaries in binaries_by_batch[1:] for binary in binaries] == []


def test_attention_prefetches_pages_and_uses_tensor_cores_except_in_float32(binaries_by_batch, target):
    prefill, decode = (binary.ptx for binary in binaries_by_batch[0] if binary.name == "_attend")
    is_16_bit = MODELS[target[1]][0] != torch.float32
    assert (("wgmma.mma_async" if target[0] == 90 else "mma.sync") in prefill) == is_16_bit
    assert ("mma.sync" in decode) == is_16_bit
    assert "cp.async.cg" in prefill
    assert "cp.async.cg" in decode


@pytest.mark.parametrize(
    ("capability", "dtype", "name", "num_experts"),
    [
        (90, torch.float16, "GPTQ", 0),
        (90, torch.bfloat16, "MXFP4", 32),
        (90, torch.float32, "Q5_K", 0),
        (80, torch.bfloat16, "FP8", 0),
        (80, torch.bfloat16, "Q6_K", 0),
    ],
    ids=str,
)
def test_the_self_checks_rows_compile_every_coded_product_and_each_fits(workers, capability, dtype, name, num_experts):
    few = min(num_experts, 3)
    checked = [(count * max(1, few), 150, few) for count in ROWS_OF_EACH_TILING]
    served = [(count, 4096, num_experts) for count in (1, 16, 48, 256, 4096)]
    launch = partial(run_coded, dtype, SCHEMES[name])
    binaries = workers.submit(compile_each, capability, launch, checked + served).result()
    assert binaries[0] and not any(binaries[len(checked) :])
    for binary in (each for own in binaries for each in own):
        assert binary.shared_bytes <= SHARED_BYTES and binary.stack_bytes <= 64, binary[:4]
