"""The CPU's products on each kind of coded weight, in exact and in narrow arithmetic."""

import pytest
import torch

from omni.kernels.cpu import CpuKernels
from omni.kernels.cuda import CudaKernels
from omni.kernels.interface import Addend
from omni.kernels.quantized import from_codes, quantize, widened
from omni.kernels.schemes import FP4_LEVELS, Scheme

SCHEMES = {
    "int8": Scheme(8, 32, torch.float16),
    "int4": Scheme(4, 32, torch.float16),
    "plain-zeros": Scheme(4, 128, torch.float32, "zeros"),
    "plain-offsets": Scheme(5, 32, torch.int8, "offsets", outer_size=256),
    "plain-halves": Scheme(6, 16, torch.int8, outer_size=256),
    "table": Scheme(4, 32, torch.bfloat16, levels=FP4_LEVELS),
    "plain-fp8": Scheme(8, 128, torch.float32, is_fp8=True),
}


def random_weight(scheme, outputs=75, inputs=512):
    torch.manual_seed(0)
    codes, count = torch.randint(1 << scheme.bits, (outputs, inputs), dtype=torch.uint8), 2 if scheme.shift else 1
    codes[codes & 127 == 127] = 255 - scheme.is_fp8 if scheme.bits == 8 else 0  # FP8 keeps those two for NaN
    outer = torch.rand(outputs, inputs // 256, count) if scheme.outer_size else None
    return from_codes(scheme, codes, torch.rand(outputs, inputs // scheme.group_size, count) * 9 + 1, outer)


def errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


def in_bytes(rows, size):
    groups = rows.unflatten(1, (-1, size))
    scales = groups.abs().amax(2, keepdim=True) / 127
    return ((groups / scales).round() * scales).flatten(1)


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("name", SCHEMES)
def test_product_equals_that_of_the_widened_weight_in_any_batch(name, rounds):
    scheme = SCHEMES[name]
    weight, rows = random_weight(scheme), torch.randn(70, 512)
    product = CpuKernels(int8_activations=rounds).linear(weight)
    seen, whole = in_bytes(rows, min(32, scheme.group_size)) if rounds and not scheme.is_fp8 else rows, product(rows)
    # Now and then a value lies so near the middle of two levels that it goes to the other.
    assert errors(whole, seen @ widened(weight).T).quantile(0.9 if rounds else 1.0) < 2e-6
    for size in 1, 3, 7, 13:
        assert torch.equal(torch.cat([product(part) for part in rows.split(size)]), whole)
    torch.testing.assert_close(
        product.weight_rows(torch.tensor([74, 3])), widened(weight)[[74, 3]], atol=1e-4, rtol=1e-6
    )
    assert torch.equal(widened(product.weights()[0]), widened(weight))


def test_bfloat16_arithmetic_rounds_only_the_rows():
    weight, rows, kernels = torch.randn(75, 100).bfloat16(), torch.randn(70, 100), CpuKernels(torch.bfloat16)
    product = kernels.linear(weight)
    assert errors(product(rows), rows.bfloat16().float() @ weight.float().T).max() < 2e-6
    assert torch.equal(product(rows[:1]), product(rows)[:1])
    with kernels.exactly():
        assert errors(product(rows), rows @ weight.float().T).max() < 2e-6


def test_rounded_rows_keep_zeros_and_nan():
    rows = torch.zeros(2, 512)
    rows[1, 5] = torch.nan
    zero, spoiled = CpuKernels(int8_activations=True).linear(random_weight(SCHEMES["int8"]))(rows)
    assert not zero.any()
    assert spoiled.isnan().all()


@pytest.mark.parametrize("device", ["cpu", "torch"])
@pytest.mark.parametrize("bits", [(8, 8), (4, 8), (None, 4)])
def test_plain_weights_of_unlike_schemes_share_a_product_and_take_addends(bits, device):
    weights = [
        quantize(weight, each) if each else weight for weight, each in zip(torch.randn(2, 50, 64), bits, strict=True)
    ]
    rows, addend = torch.randn(9, 64), Addend(torch.tensor([7, 2]), torch.randn(2, 100))
    both = (rows @ torch.cat(list(map(widened, weights))).T).index_add(0, *addend)
    product = (CpuKernels() if device == "cpu" else CudaKernels(rows.device, rows.dtype, forms={})).linear(weights)
    assert errors(product(rows, [addend]), both).max() < 2e-6
    assert all(map(torch.equal, map(widened, product.weights()), map(widened, weights)))
    gated = CpuKernels().gated_linear(*weights)(rows, [addend])
    assert errors(gated, torch.nn.functional.silu(both[:, :50]) * both[:, 50:]).max() < 2e-6


@pytest.mark.parametrize("ranks", [(16,), (5, 0, 70), (512, 512, 512)])
def test_plain_low_rank_products_match_torch_for_their_own_rows(ranks):
    downs, ups = [torch.randn(rank, 300) for rank in ranks], [torch.randn(70 + rank % 3, rank) for rank in ranks]
    rows, own = torch.randn(20, 300), torch.randperm(20)[:15]
    change = CpuKernels().low_rank(downs, ups)
    expected = torch.cat([rows[own] @ down.T @ up.T for down, up in zip(downs, ups, strict=True)], dim=1)
    assert errors(change(rows, own).values, expected).max() < 2e-6
    assert torch.equal(change(rows, own[3:4]).values, change(rows, own).values[3:4])
    with pytest.raises(ValueError, match="outside the batch"):
        change(rows, own + 19)


@pytest.mark.parametrize("name", SCHEMES)
def test_gradients_go_back_through_the_codes_of_a_weight(name):
    weight, gradients = random_weight(SCHEMES[name]), torch.randn(30, 75)
    assert errors(CpuKernels().linear(weight).transposed(gradients), gradients @ widened(weight)).max() < 2e-6
