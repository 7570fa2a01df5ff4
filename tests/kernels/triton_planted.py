"""The self-check on real Triton kernels: ours, and one with a fault planted in it."""

import torch
import triton
import triton.language as tl

from omni.kernels.cuda import CudaKernels
from omni.kernels.cuda.forms import fast_forms
from omni.kernels.quantized import quantize
from tests.kernels.triton_checks import AttentionPair


@triton.jit
def _swapped_gate(gate_up, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, TILE)
    up = tl.load(gate_up + row * 2 * WIDTH + columns, mask=columns < WIDTH)
    gate = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, mask=columns < WIDTH)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask=columns < WIDTH)


def swapped_gate(gate_up):
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _swapped_gate[(len(out),)](gate_up, out, out.shape[1], triton.next_power_of_2(out.shape[1]))
    return out


def serve_with_a_wrong_kernel(device, folder):
    """Gives what is in use and the faults, once a whole model has matched transformers."""
    from tests.kernels.triton_model_check import check_qwen3

    device = torch.device(device)
    forms = fast_forms(device, torch.float32) | {"silu_mul": {"triton": swapped_gate}}
    check_qwen3(device, folder, kernels := CudaKernels(device, torch.float32, forms=forms))
    return kernels.in_use, kernels.faults


def run_every_operation(device, dtype, spec):
    kernels = CudaKernels.checked(torch.device(device), dtype)
    rows = torch.randn(2, 64, device=device).to(dtype)
    pair = AttentionPair(device, dtype, spec, "normed", [(3, 2)])
    qkv, batch = pair.inputs([(3, 2)])
    kernels.attention(qkv, pair.cache, batch, spec, pair.rotary)
    kernels.gated_linear(rows, rows)(kernels.add_rms_norm(rows, None, rows[0], 1e-6))
    starts = torch.tensor([0, 1, 1, 2], dtype=torch.int32, device=device)
    kernels.grouped_product(rows, torch.randn(3, 32, 64, device=device).to(dtype), starts)
    kernels.linear(quantize(torch.randn(40, 64), 4))(rows)
    indices = torch.zeros(2, 2, dtype=torch.int64, device=device)
    kernels.steer(rows, torch.ones(2, 2, 3, device=device), indices, rows.float(), torch.zeros_like(rows).float())
    kernels.mask_logits(rows.float(), indices.int())
    return kernels.in_use, kernels.faults
