import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from omni.errors import LaunchError
from omni.kernels.cpu import CpuKernels
from omni.kernels.cpu.simd import HAS_HALVES
from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, PagedBatch, Rotary
from omni.kernels.quantized import quantize, widened
from tests.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels("cpu", torch.float32)
ROW_COUNTS = [0, 1, 2, 3, 4, 5, 6, 7, 13, 32, 131]
MAX_POSITIONS = 800
PAGES = MAX_POSITIONS // BLOCK_SIZE


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


def random_weight(out_features, in_features, dtype=torch.float32):
    return (torch.randn(out_features, in_features) / in_features**0.5).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (16, 64), (41, 33), (200, 577), (24, 2050)])
def test_products_match_the_reference(kernels, shape, dtype):
    weight, up, bias = random_weight(*shape, dtype), random_weight(*shape, dtype), torch.randn(shape[0]).to(dtype)
    for method, arguments in ("linear", [weight]), ("linear", [weight, bias]), ("gated_linear", [weight, up]):
        actual, expected = (getattr(each, method)(*arguments) for each in (kernels, REFERENCE))
        for count in ROW_COUNTS:
            rows = torch.randn(count, shape[1])
            assert_close(actual(rows), expected(rows))


def test_products_take_strided_weights_and_rows(kernels):
    weight, rows = torch.nn.Parameter(random_weight(40, 50).T), torch.randn(9, 80)[:, ::2]
    assert_close(kernels.linear(weight)(rows), REFERENCE.linear(weight)(rows))


def test_weights_are_narrowed_only_when_that_is_exact(kernels):
    weight = random_weight(2048, 8, torch.bfloat16).float()
    assert kernels.linear(weight).weights()[0].dtype is torch.bfloat16
    weight[-1, -1] = 1 + 2**-20
    assert torch.equal(kernels.linear(weight)(torch.eye(8)), weight.T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (1000, 96), (4096, 128)])
def test_greedy_head_has_the_exact_argmax_even_among_near_ties(kernels, shape, dtype):
    spread = random_weight(*shape)
    alike = spread[:1] + 0.004 * spread  # closer to each other than int8 can tell
    tied = spread[torch.arange(shape[0]) % 5]
    for weight in spread, alike, tied, spread * torch.rand(shape[0], 1) ** 8, -spread.abs(), 0 * spread:
        exact = kernels.head(weight.to(dtype))
        greedy = exact.greedy
        for row in (*torch.randn(20, 1, shape[1]), torch.ones(1, shape[1]), torch.zeros(1, shape[1])):
            actual, expected = greedy(row), exact(row)
            assert (actual.argmax(), actual.max()) == (expected.argmax(), expected.max())
            assert (actual >= expected).all()


def test_greedy_head_skips_most_of_the_weight(kernels):
    head = kernels.head(random_weight(16384, 128))
    row = torch.randn(1, 128)
    assert (head.greedy(row) == head(row)).float().mean() < 0.05


def test_gate_is_accurate_at_every_magnitude(kernels):
    gates = torch.cat([torch.linspace(-80, 80, 4001), torch.tensor([-1e30, -200, 200, 1e30, torch.nan])])
    rows = torch.stack([gates, torch.ones_like(gates)], dim=1)
    actual = kernels.gated_linear(*torch.eye(2).split(1))(rows)[:, 0]
    expected = torch.nn.functional.silu(gates.double()).float()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0, equal_nan=True)


def test_product_of_a_row_is_the_same_in_any_batch_and_thread(kernels, set_threads):
    project = kernels.gated_linear(random_weight(100, 700, torch.bfloat16), random_weight(100, 700, torch.bfloat16))
    rows = torch.randn(200, 700)
    whole = project(rows)
    for threads, size in (1, 1), (2, 2), (2, 5), (3, 32):
        set_threads(threads)
        with ThreadPoolExecutor(2) as callers:
            assert torch.equal(torch.cat(list(callers.map(project, rows.split(size)))), whole)


@pytest.mark.parametrize("width", [1, 7, 64, 579])
@pytest.mark.parametrize("with_update", [False, True])
def test_norm_matches_the_reference_and_updates_in_place(kernels, width, with_update):
    for count in ROW_COUNTS:
        residual, weight = torch.randn(count, width), torch.randn(width)
        update = torch.randn(count, width) if with_update else None
        expected_residual = residual.clone()
        expected = REFERENCE.add_rms_norm(expected_residual, update, weight, 0.01)
        assert_close(kernels.add_rms_norm(residual, update, weight, 0.01), expected)
        assert torch.equal(residual, expected_residual)


def make_rotary(head_dim, *, norms):
    angles = torch.rand(MAX_POSITIONS, head_dim // 2) * 6.28
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    return Rotary(cos_sin, torch.randn(head_dim), torch.randn(head_dim), 0.01) if norms else Rotary(cos_sin)


def make_batch(spans, tables):
    """`spans` holds (sequence, first position, rows). Table entries past a context name no real block."""
    positions = [range(start, start + count) for _, start, count in spans]
    live_tables = tables[[sequence for sequence, _, _ in spans]]
    slots = []
    for table, span in zip(live_tables, positions, strict=True):
        slots += [int(table[position // BLOCK_SIZE]) * BLOCK_SIZE + position % BLOCK_SIZE for position in span]
        table[-(-span.stop // BLOCK_SIZE) :] = 1 << 30
    starts = [0, *itertools.accumulate(map(len, positions))]
    columns = [*itertools.chain(*positions)], slots, starts, [span.stop for span in positions]
    tensors = (torch.tensor(column, dtype=torch.int32) for column in columns)
    return PagedBatch(*tensors, live_tables, max(map(len, positions), default=0))


def make_tables(sequences):
    return torch.randperm(sequences * PAGES, dtype=torch.int32).view(sequences, PAGES)


def poisoned_cache(kernels, tables, spec):
    cache = kernels.allocate_cache(tables.numel(), spec)
    for pages in cache:
        pages.fill_(torch.nan)
    return cache


def random_qkv(count, spec):
    return torch.randn(count, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)


STEPS = [
    [(0, 0, 1)],
    [(0, 1, 1), (1, 0, 37), (2, 0, 250)],
    [],
    [(2, 250, 290), (0, 2, 14), (1, 37, 1)],
    [(2, 540, 1)],
    [(2, 541, 2)],
    [(0, 16, 1), (1, 38, 1), (2, 543, 1)],
    [(0, 17, 1), (2, 544, 1)],
]
SPECS = [
    AttentionSpec(9, 3, 64, 0.125),
    AttentionSpec(2, 2, 8, 0.5),
    AttentionSpec(4, 1, 16, 0.4, window=1),
    AttentionSpec(7, 1, 80, 0.1, window=21),
    AttentionSpec(2, 1, 96, 0.2, softcap=3.0),
    AttentionSpec(4, 2, 32, 0.2, sinks=torch.tensor([-200.0, 0.5, 4.0, 200.0])),
    AttentionSpec(2, 2, 128, 0.1, window=300, softcap=50.0),
    AttentionSpec(2, 1, 256, 0.06),
    AttentionSpec(1, 1, 512, 0.04),
    AttentionSpec(50, 1, 6, 0.4, window=256),
]


@pytest.mark.parametrize("rope", ["none", "plain", "normed"])
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: "-".join(map(str, dataclasses.astuple(spec))))
def test_attention_matches_the_reference_over_mixed_steps(kernels, spec, rope):
    rotary = None if rope == "none" else make_rotary(spec.head_dim, norms=rope == "normed")
    tables = make_tables(3)
    cache, reference_cache = poisoned_cache(kernels, tables, spec), poisoned_cache(REFERENCE, tables, spec)
    for spans in STEPS:
        batch = make_batch(spans, tables)
        qkv = random_qkv(len(batch.positions), spec)
        expected = REFERENCE.attention(qkv, reference_cache, batch, spec, rotary)
        assert_close(kernels.attention(qkv, cache, batch, spec, rotary), expected)


@pytest.mark.parametrize("window", [None, 270])
def test_attention_of_a_row_is_the_same_however_it_is_chunked_and_padded(kernels, set_threads, window):
    spec, rotary, tables = AttentionSpec(6, 2, 24, 0.3, window), make_rotary(24, norms=True), make_tables(2)
    qkv = random_qkv(600, spec)
    whole = kernels.attention(
        qkv.clone(), poisoned_cache(kernels, tables, spec), make_batch([(0, 0, 600)], tables), spec, rotary
    )
    for threads, size, padding in (1, 77, 0), (2, 1, 0), (3, 2, 1), (2, 31, 5):
        set_threads(threads)
        cache = poisoned_cache(kernels, tables, spec)
        for start in range(0, 600, size):
            rows = qkv[start : start + size]
            batch = make_batch([(0, start, len(rows))] + [(1, 0, 1)] * padding, tables)
            result = kernels.attention(torch.cat([rows, random_qkv(padding, spec)]), cache, batch, spec, rotary)
            assert torch.equal(result[: len(rows)], whole[start : start + size])
            assert result.isfinite().all()


@pytest.mark.parametrize(
    ("field", "index", "value"),
    [
        ("slots", 3, PAGES * BLOCK_SIZE),
        ("slots", 3, -1),
        ("positions", 19, MAX_POSITIONS),
        ("query_starts", 1, 21),
        ("block_tables", (0, 1), PAGES),
    ],
)
def test_batch_that_points_outside_its_tensors_is_refused(kernels, field, index, value):
    spec, tables = SPECS[0], make_tables(1)
    batch = make_batch([(0, 0, 20)], tables)
    getattr(batch, field)[index] = value
    with pytest.raises(ValueError, match="reach past the cache"):
        kernels.attention(random_qkv(20, spec), poisoned_cache(kernels, tables, spec), batch, spec, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("spec", [SPECS[0], SPECS[1], SPECS[3], SPECS[5]], ids=["grouped", "narrow", "window", "wide"])
def test_rows_that_share_pages_get_the_bits_that_they_get_alone(set_threads, spec, dtype):
    """Two prefixes of 290 positions, whose followers alternate in the batch, and leave them at different pages."""
    if dtype is torch.float16 and not HAS_HALVES:
        pytest.skip("this CPU doesn't convert float16")
    kernels, rotary, tables = CpuKernels(kv_dtype=dtype), make_rotary(spec.head_dim, norms=False), make_tables(12)
    tables[0] = tables[0].sort().values
    cache, lengths = poisoned_cache(kernels, tables, spec), [290, 290, 288, 288, 288, 256, 272, 16, 288, 288, 0, 48]

    def attend(spans, qkv):
        return kernels.attention(qkv.clone(), cache, make_batch(spans, tables), spec, rotary)

    attend([(0, 0, 290), (1, 0, 290)], random_qkv(580, spec))
    for sequence, length in list(enumerate(lengths))[2:]:
        tables[sequence, : length // BLOCK_SIZE] = tables[sequence % 2, : length // BLOCK_SIZE]
    for threads, counts in (1, [1, 1, 20, 1, 2, 3, 1, 5, 1, 17, 4, 1]), (2, [1] * 12), (3, [1, 0, 1] + [0] * 9):
        set_threads(threads)
        spans = [(sequence, lengths[sequence], count) for sequence, count in enumerate(counts) if count]
        parts = [random_qkv(count, spec) for _, _, count in spans]
        together = attend(spans, torch.cat(parts))
        assert together.isfinite().all()
        assert torch.equal(together, torch.cat([attend([span], qkv) for span, qkv in zip(spans, parts, strict=True)]))
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]


@pytest.mark.skipif(not HAS_HALVES, reason="this CPU doesn't convert float16")
@pytest.mark.parametrize("spec", SPECS[::2], ids=lambda spec: str(spec.head_dim))
def test_sixteen_bit_pages_round_only_the_keys_and_values(kernels, spec):
    tables, halves = make_tables(3), CpuKernels(kv_dtype=torch.float16)
    caches = [poisoned_cache(each, tables, spec) for each in (halves, kernels)]
    assert caches[0].keys.nbytes * 2 == caches[1].keys.nbytes
    for spans in STEPS:
        batch, qkv = make_batch(spans, tables), random_qkv(sum(count for *_, count in spans), spec)
        qkv[-1:, -1] = -7e4
        narrowed = qkv.clamp(min=-65504).half().float()
        rounded = torch.where(torch.arange(qkv.shape[1]) < spec.num_heads * spec.head_dim, qkv, narrowed)
        expected = kernels.attention(rounded, caches[1], batch, spec, None)
        assert torch.equal(halves.attention(qkv, caches[0], batch, spec, None), expected)


@pytest.mark.parametrize("bits", [None, 4])
def test_each_row_gets_the_mix_of_its_own_experts_in_any_batch(kernels, bits):
    stack = torch.randn(9, 70, 96).bfloat16() / 10
    stack = stack if bits is None else quantize(stack, bits)
    product, rows, shares = kernels.linear(stack), torch.randn(400, 96), torch.rand(400, 2)
    chosen = torch.stack([torch.randint(1, 7, (400,)), torch.full((400,), 8)], dim=1)

    def mixed(own):
        routing = kernels.route(rows[own], chosen[own], 9)
        return kernels.mix(product.grouped(routing.rows, routing.starts), routing, shares[own])

    whole, floats = mixed(slice(None)), widened(stack.float())
    assert_close(whole, torch.einsum("re,reoi,ri->ro", shares, floats[chosen], rows))
    assert all(torch.equal(mixed(slice(count)), whole[:count]) for count in (1, 5, 20))
    assert torch.equal(widened(product.weights()[0]).float(), floats)
    with pytest.raises(ValueError, match="an expert that doesn't exist"):
        kernels.route(rows, chosen, 8)


def test_position_past_the_rope_table_is_refused(kernels):
    spec, tables = SPECS[0], make_tables(1)
    cache, batch = poisoned_cache(kernels, tables, spec), make_batch([(0, 0, 20)], tables)
    with pytest.raises(ValueError, match="RoPE table"):
        kernels.attention(random_qkv(20, spec), cache, batch, spec, Rotary(torch.ones(19, 64)))


@pytest.mark.parametrize("rows", [torch.zeros(2, 9), torch.zeros(2, 8).double(), torch.zeros(2, 8, device="meta")])
def test_rows_of_the_wrong_kind_are_refused(kernels, rows):
    with pytest.raises(ValueError, match=r"rows must be a contiguous torch.float32 tensor of shape \[2, 8\]"):
        kernels.linear(random_weight(4, 8))(rows)


def test_oversized_heads_end_the_launch(kernels):
    with pytest.raises(LaunchError, match="head_dim 514"):
        kernels.allocate_cache(1, AttentionSpec(1, 1, 514, 1.0))


def test_other_dtypes_end_the_launch():
    with pytest.raises(LaunchError, match=r"--dtype float16 .* use --dtype float32"):
        CpuKernels(torch.float16)


@pytest.mark.parametrize(("num_rows", "outputs", "inputs"), [(1, 5, 7), (13, 75, 100), (300, 200, 160), (40, 16, 64)])
def test_gradients_go_back_through_plain_gated_and_grouped_products(num_rows, outputs, inputs):
    kernels, close = CpuKernels(), partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
    (gate, up), rows = torch.randn(2, outputs, inputs), torch.randn(num_rows, inputs)
    both, gradients = torch.cat([gate, up]), torch.randn(num_rows, 2 * outputs)
    for product in kernels.linear([gate, up]), kernels.gated_linear(gate, up):
        close(product.unactivated(rows), rows @ both.T)
        close(product.transposed(gradients), gradients @ both)
    stack, half, own = torch.stack([gate, gate, up]), num_rows // 2, gradients[:, :outputs]
    starts = torch.tensor([0, half, half, num_rows], dtype=torch.int32)
    close(kernels.linear(stack).transposed(own, starts), torch.cat([own[:half] @ gate, own[half:] @ up]))
