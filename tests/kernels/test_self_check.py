"""What the self-check's trials can tell apart, and which forms it is offered."""

import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from omni import LaunchError
from omni.kernels import plain
from omni.kernels.cuda import CudaKernels, forms
from omni.kernels.interface import AttentionSpec
from omni.runner.devices import choose_dtype
from tests.kernels.triton_checks import AttentionPair, assert_close

CPU = torch.device("cpu")
SPEC = AttentionSpec(4, 2, 16, 0.25, window=200, softcap=2.0)
SEQUENCES = [(0, 1), (210, 1), (20, 9)]


def attend(operation_forms, dtype=torch.bfloat16):
    """The kernels, once their attention has matched the reference."""
    pair = AttentionPair("cpu", dtype, SPEC, "normed", SEQUENCES)
    pair.kernels = CudaKernels(CPU, dtype, forms=operation_forms)
    qkv, batch = pair.inputs(SEQUENCES)
    pair.assert_matches(pair.attend(qkv, batch), qkv, batch)
    return pair.kernels


def with_spec(**changes):
    return lambda qkv, cache, batch, spec: plain.paged_attention(qkv, cache, batch, replace(spec, **changes))


def with_a_stray_write(qkv, cache, *rest):
    plain.rotate_and_cache(qkv, cache, *rest)
    cache.values.nan_to_num_()


def without_key_norm(qkv, cache, batch, spec, rotary):
    plain.rotate_and_cache(qkv, cache, batch, spec, replace(rotary, key_norm=None))


def reading_past_a_context(qkv, cache, batch, spec):
    return plain.paged_attention(qkv, cache, replace(batch, context_lens=batch.context_lens.clamp(min=2)), spec)


def failing_to_compile(*_):
    raise RuntimeError("ptxas fatal\nand a long listing")


@pytest.mark.parametrize(
    ("operation", "form", "reason"),
    [
        ("paged_attention", with_spec(window=None), "differs from plain torch"),
        ("paged_attention", with_spec(window=199), "differs from plain torch"),
        ("paged_attention", with_spec(softcap=None), "differs from plain torch"),
        ("paged_attention", reading_past_a_context, "differs from plain torch by inf"),
        ("paged_attention", failing_to_compile, "failed with RuntimeError: ptxas fatal, so its plain form is used"),
        ("rotate_and_cache", with_a_stray_write, "differs from plain torch by inf"),
        ("rotate_and_cache", without_key_norm, "differs from plain torch"),
    ],
    ids=["no window", "narrow window", "no softcap", "stray read", "no binary", "stray write", "no key norm"],
)
def test_a_faulty_kernel_is_replaced_and_logged(operation, form, reason, caplog):
    kernels = attend({operation: {"planted": form}})
    (fault,) = kernels.faults
    assert fault.startswith(f"{operation} by planted {reason}") and fault in caplog.text
    assert kernels.in_use[operation] == "plain"


def test_a_failed_form_gives_way_to_the_next_and_is_tried_once():
    calls = []
    wrong = {"wrong": lambda qkv, *_: calls.append(1) or qkv, "right": plain.paged_attention}
    pair = AttentionPair("cpu", torch.float32, SPEC, None, SEQUENCES)
    pair.kernels = CudaKernels(CPU, torch.float32, forms={"paged_attention": wrong})
    for _ in range(2):
        pair.attend(*pair.inputs(SEQUENCES))
    assert (pair.kernels.in_use["paged_attention"], calls) == ("right", [1])


def documented_flash_attention(
    q, k_cache, v_cache, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, softmax_scale, **options
):
    """What FlashAttention 3 says that `flash_attn_with_kvcache` computes. The library itself needs a GPU."""
    assert options["causal"] and max_seqlen_q == cu_seqlens_q.diff().max()
    assert q.stride(-1) == k_cache.stride(-1) == v_cache.stride(-1) == 1
    (left, right), outputs = options["window_size"], []
    for own, table, length in zip(q.split(cu_seqlens_q.diff().tolist()), page_table, cache_seqlens, strict=True):
        keys, values = (
            pages[table].flatten(0, 1)[:length].repeat_interleave(q.shape[1] // pages.shape[2], dim=1).float()
            for pages in (k_cache, v_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", own.float(), keys) * softmax_scale
        scores = (scores / options["softcap"]).tanh() * options["softcap"]
        ahead = torch.arange(length) - (torch.arange(len(own)) + length - len(own))[:, None]
        weights = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf).softmax(dim=-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
    return torch.cat(outputs).to(q.dtype)


def test_flash_attention_comes_first_where_it_is_installed(monkeypatch):
    name = "flash_attn_interface"
    library = SimpleNamespace(__spec__=ModuleSpec(name, None), flash_attn_with_kvcache=documented_flash_attention)
    monkeypatch.setitem(sys.modules, name, library)
    assert list(forms.fast_forms(CPU, torch.float32)["paged_attention"]) == ["triton"]
    kernels = attend({"paged_attention": forms.fast_forms(CPU, torch.bfloat16)["paged_attention"]})
    assert (kernels.in_use["paged_attention"], kernels.faults) == ("flash-attention", [])


def test_a_user_can_skip_an_operation_or_a_library(monkeypatch):
    monkeypatch.setenv("OMNI_SKIP_KERNELS", "steer, xgrammar")
    assert [name for name, own in forms.fast_forms(CPU, torch.float32).items() if not own] == ["steer", "mask_logits"]
    monkeypatch.setenv("OMNI_SKIP_KERNELS", "tritn")
    with pytest.raises(LaunchError, match=r"names 'tritn', and it takes these: triton, .*steer"):
        forms.fast_forms(CPU, torch.float32)


def test_torchs_grouped_product_is_called_as_torch_expects():
    kernels = CudaKernels(CPU, torch.bfloat16, forms={"grouped_product": {"torch": forms.torch_grouped_product}})
    rows, weights = torch.randn(3, 32).bfloat16(), torch.randn(4, 16, 32).bfloat16()
    actual = kernels.grouped_product(rows, weights, torch.tensor([0, 0, 2, 2, 3], dtype=torch.int32))
    assert_close(actual, torch.einsum("ri,roi->ro", rows, weights[[1, 1, 3]]))
    assert kernels.in_use == {"grouped_product": "torch"}


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_auto_keeps_the_checkpoints_dtype_on_a_gpu_and_says_what_float32_costs(stored, caplog):
    assert choose_dtype("auto", torch.device("cuda"), stored) is stored
    assert ("use --dtype bfloat16" in caplog.text) == (stored is torch.float32)
