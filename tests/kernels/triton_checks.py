"""Comparisons of `CudaKernels` with plain torch. Each takes the device: the CPU under the interpreter, or a GPU."""

from itertools import accumulate

import torch

from omni.kernels.cuda import CudaKernels
from omni.kernels.interface import BLOCK_SIZE, PagedBatch, Rotary
from omni.kernels.quantized import from_codes, widened
from tests.kernels.reference import ReferenceKernels

# Four steps of each 16-bit type, which is rounded after RoPE, after the softmax and at the end.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4 * 2**-10, torch.bfloat16: 4 * 2**-7}


def assert_close(actual, expected):
    tolerance = TOLERANCES[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def both_kernels(device, dtype):
    torch.manual_seed(0)
    return CudaKernels(torch.device(device), dtype), ReferenceKernels(device, dtype)


def check_linear(device, dtype):
    kernels, reference = both_kernels(device, dtype)
    weight, bias = torch.randn(48, 24).T / 7, torch.randn(24, dtype=torch.float64)
    rows = torch.randn(5, 48).to(device, dtype)
    assert_close(kernels.linear(weight)(rows), reference.linear(weight)(rows))
    assert_close(kernels.linear(weight, bias)(rows), reference.linear(weight, bias)(rows))


def check_gated_linear(device, dtype, width):
    kernels, reference = both_kernels(device, dtype)
    gate, up = torch.randn(2, width, 32) / 4
    rows = torch.randn(3, 32).to(device, dtype)
    assert_close(kernels.gated_linear(gate, up)(rows), reference.gated_linear(gate, up)(rows))


def check_add_rms_norm(device, dtype, width):
    kernels, reference = both_kernels(device, dtype)
    # The first row is small enough for eps to matter, and the squares of the last overflow float16.
    residual, update = (torch.randn(2, 3, width) * torch.tensor([[1e-3], [1.0], [1e3]])).to(device, dtype)
    weight, expected = torch.randn(width).to(device, dtype), residual.clone()
    for addend in (None, update):
        normed = kernels.add_rms_norm(residual, addend, weight, 1e-5)
        assert_close(normed, reference.add_rms_norm(expected, addend, weight, 1e-5))
        assert_close(residual, expected)


def check_grouped_product(device, dtype, counts, is_transposed):
    kernels, _ = both_kernels(device, dtype)
    rows, weights = (
        torch.randn(sum(counts), 70).to(device, dtype),
        (torch.randn(len(counts), 75, 70) / 8).to(device, dtype),
    )
    weights = weights.mT.contiguous().mT if is_transposed else weights
    starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)
    owners = [group for group, count in enumerate(counts) for _ in range(count)]
    expected = torch.einsum("ri,roi->ro", rows.float(), weights[owners].float()).to(dtype)
    assert_close(kernels.grouped_product(rows, weights, starts), expected)


def coded_weight(scheme, *shape, is_shuffled=False):
    """Random codes and factors, scaled so that a product keeps the size of its rows."""
    *leading, inputs = shape
    codes, count = torch.randint(1 << scheme.bits, shape, dtype=torch.uint8), 2 if scheme.shift else 1
    if scheme.is_fp8:
        codes[codes & 127 == 127] = 0  # it keeps those two for NaN
    factors = torch.rand(*leading, -(-inputs // scheme.group_size), count) * 9 + 1
    outer = torch.rand(*leading, -(-inputs // scheme.outer_size), count) if scheme.outer_size else None
    order = torch.randperm(inputs) if is_shuffled else None
    size = widened(from_codes(scheme, codes, factors, outer)).std() * inputs**0.5
    (factors[..., :1] if scheme.shift == "zeros" else factors if outer is None else outer).div_(size)
    return from_codes(scheme, codes, factors, outer, order)


def check_coded_product(device, dtype, scheme, outputs, inputs, row_counts, is_shuffled=False):
    kernels, reference = both_kernels(device, dtype)
    weight, bias = coded_weight(scheme, outputs, inputs, is_shuffled=is_shuffled), torch.randn(outputs)
    product, expected = kernels.linear(weight, bias), reference.linear(weight, bias)
    for count in row_counts:
        rows = torch.randn(count, inputs).to(device, dtype)
        assert_close(product(rows), expected(rows))


def check_coded_experts(device, dtype, scheme, counts):
    kernels, _ = both_kernels(device, dtype)
    rows, weights = torch.randn(sum(counts), 96).to(device, dtype), coded_weight(scheme, len(counts), 40, 96)
    starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)
    owners = [group for group, count in enumerate(counts) for _ in range(count)]
    floats = widened(weights).to(device, dtype).float()
    expected = torch.einsum("ri,roi->ro", rows.float(), floats[owners]).to(dtype)
    assert_close(kernels.grouped_product(rows, weights.to(device, dtype), starts), expected)


def check_steer(device, dtype):
    """On strided rows that are narrower than the vectors. The last vector spares its first ten columns."""
    kernels, _ = both_kernels(device, dtype)
    rows, vectors = torch.randn(50, 4).to(device, dtype).T, torch.randn(3, 64).to(device) / 7
    nothing, add, replace, ablate = [1, 0, 0], [1, 2, 0], [0, 3, 0], [1, 0, 1]
    weights = torch.tensor([[nothing, add, nothing, ablate], [nothing, nothing, replace, add]], device=device).float()
    indices = torch.tensor([[0, 1, 0, 2], [0, 0, 2, 1]], device=device)
    h, v = rows.float(), vectors[:, :50]
    spared = torch.zeros_like(vectors)
    spared[2, :10] = 1
    expected = torch.stack(
        [h[0], h[1] + 2 * v[1], spared[2, :50] * h[2] + 3 * v[2], h[3] - (h[3] @ v[2]) * v[2] + 2 * v[1]]
    ).to(dtype)
    kernels.steer(rows, weights, indices, vectors, spared)
    assert_close(rows, expected)


def make_rotary(kind, head_dim, device, dtype):
    if kind is None:
        return None
    angles = torch.arange(4096)[:, None] * 1e4 ** -torch.linspace(0, 1, head_dim // 2)
    query_norm, key_norm = (torch.rand(2, head_dim) + 0.5).to(device, dtype)
    norms = {"plain": (None, None), "normed": (query_norm, key_norm), "keys normed": (None, key_norm)}[kind]
    return Rotary(torch.cat([angles.cos(), angles.sin()], dim=1).to(device), *norms, eps=0.05)


def make_batch(sequences, tables, device):
    """`sequences` holds (cached positions, new rows) pairs. The tensors are slices of one buffer."""
    places = [(index, cached + row) for index, (cached, rows) in enumerate(sequences) for row in range(rows)]
    parts = [
        [position for _, position in places],
        [tables[index][position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for index, position in places],
        [0, *accumulate(rows for _, rows in sequences)],
        [cached + rows for cached, rows in sequences],
        [block for table in tables for block in table],
    ]
    packed = torch.tensor([value for part in parts for value in part], dtype=torch.int32, device=device)
    *vectors, flat_tables = packed.split([len(part) for part in parts])
    return PagedBatch(*vectors, flat_tables.view(len(tables), -1), max(rows for _, rows in sequences))


class AttentionPair:
    """Both implementations, with one random history in shuffled blocks, and NaN in every other slot."""

    def __init__(self, device, dtype, spec, rotary_kind, sequences, first_block=0):
        self.kernels, self.reference = both_kernels(device, dtype)
        self.device, self.dtype, self.spec = device, dtype, spec
        self.rotary = make_rotary(rotary_kind, spec.head_dim, device, dtype)
        width = max(cached + rows for cached, rows in sequences) // BLOCK_SIZE + 2
        blocks = first_block + torch.randperm(len(sequences) * width)
        self.tables = blocks.view(-1, width).tolist()
        self.cache = self.kernels.allocate_cache(first_block + len(blocks), spec)
        self.reference_cache = self.reference.allocate_cache(first_block + len(blocks), spec)
        slots = make_batch([(0, cached) for cached, _ in sequences], self.tables, device).slots.long()
        for pages, reference_pages in zip(self.cache, self.reference_cache, strict=True):
            history = torch.randn(len(slots), spec.num_kv_heads, spec.head_dim, device=device).to(dtype)
            pages.fill_(torch.nan)
            pages[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = reference_pages[slots] = history
        self.first_block = first_block

    def inputs(self, sequences):
        batch = make_batch(sequences, self.tables, self.device)
        width = (self.spec.num_heads + 2 * self.spec.num_kv_heads) * self.spec.head_dim
        return torch.randn(len(batch.slots), width).to(self.device, self.dtype), batch

    def attend(self, qkv, batch):
        return self.kernels.attention(qkv.clone(), self.cache, batch, self.spec, self.rotary)

    def assert_matches(self, actual, qkv, batch):
        assert_close(actual, self.reference.attention(qkv, self.reference_cache, batch, self.spec, self.rotary))
        for pages, reference_pages in zip(self.cache, self.reference_cache, strict=True):
            written = pages[self.first_block :].transpose(1, 2).flatten(0, 1)
            expected = reference_pages[self.first_block * BLOCK_SIZE :]
            assert torch.equal(written.isnan(), expected.isnan()), "the wrong slots were written"
            assert_close(written.nan_to_num(), expected.nan_to_num())


def check_attention(device, dtype, spec, rotary_kind, sequences, first_block=0):
    pair = AttentionPair(device, dtype, spec, rotary_kind, sequences, first_block)
    qkv, batch = pair.inputs(sequences)
    pair.assert_matches(pair.attend(qkv, batch), qkv, batch)


def check_overflowed_value(device, dtype, spec):
    """Only the rows that see it are spoiled."""
    pair = AttentionPair(device, dtype, spec, "plain", [(0, 9)])
    qkv, batch = pair.inputs([(0, 9)])
    expected = pair.attend(qkv.clone(), batch)
    qkv[5, -1] = torch.inf
    actual = pair.attend(qkv, batch)
    assert torch.equal(actual[:5], expected[:5]) and actual[5:].isnan().all()


def check_attention_replay(device, dtype, spec, captured, replays):
    history = max(cached + rows for sequences in replays for cached, rows in sequences)
    pair = AttentionPair(device, dtype, spec, "normed", [(history, 0)] * len(captured))
    static_qkv, static_batch = pair.inputs(captured)
    pair.assert_matches(pair.attend(static_qkv, static_batch), static_qkv, static_batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = pair.attend(static_qkv, static_batch)
    for sequences in replays:
        qkv, batch = pair.inputs(sequences)
        static_qkv.copy_(qkv)
        for name in ("positions", "slots", "query_starts", "context_lens"):
            getattr(static_batch, name).copy_(getattr(batch, name))
        graph.replay()
        pair.assert_matches(actual, qkv, batch)


def check_feed_forward_replay(device, dtype):
    kernels, reference = both_kernels(device, dtype)
    gate, up = torch.randn(2, 512, 256) / 32
    gated, weight = kernels.gated_linear(gate, up), torch.rand(256).to(device, dtype)
    residual, update = torch.randn(2, 4, 256).to(device, dtype)
    gated(kernels.add_rms_norm(residual, update, weight, 1e-6))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = gated(kernels.add_rms_norm(residual, update, weight, 1e-6))
    expected = reference.add_rms_norm(residual.normal_().clone(), update.normal_(), weight, 1e-6)
    graph.replay()
    assert_close(actual, reference.gated_linear(gate, up)(expected))
