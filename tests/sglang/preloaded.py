"""Imports what each of SGLang's processes would spend most of its start on."""

import multiprocessing
import os
from importlib import import_module
from types import ModuleType

import sgl_kernel
import torch

from omni.backends.sglang import engine

os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Gemma 3 would compile its norms for a minute
os.environ["TRITON_INTERPRET"] = "1"  # so that its triton attention runs on a CPU, slowly
_LOOKED_UP = """fused_sigmoid_mul_cpu fused_qk_gemma_rmsnorm_cpu fused_qk_gemma_rmsnorm_with_gate_cpu
    fused_qkvzba_split_reshape_cat_contiguous_cpu gemma_qkv_rmsnorm_cpu gemma_rmsnorm_residual_scalar_cpu
    gemma_dual_rmsnorm_residual_scalar_cpu gemma4_fused_routing_cpu gemma_routing_post_topk_cpu"""
_CORES = sorted(os.sched_getaffinity(0))
os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", f"{_CORES[0]}|{_CORES[-1]}")
# SGLang sets aside cache for all the tokens of a request that ignores its stops, and so would never retract one.
os.environ |= {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "11"}
engine.prepare_environment(on_cpu=True, rendezvous_file=None)
# Some models look these kernels up as they are imported. As with those of `sgl_kernel`, none may be called.
for name in _LOOKED_UP.split():
    setattr(torch.ops.sgl_kernel, name, getattr(sgl_kernel, name))
for name in ("sglang.srt.entrypoints.engine", "sglang.srt.models.registry", "omni.backends.sglang.ranks.hooks"):
    import_module(name)
import_module("sglang.srt.managers.multimodal_processor").import_processors("sglang.srt.multimodal.processors")


def _unpinned(make):
    return lambda *args, **options: make(*args, **options | {"pin_memory": False})


# SGLang's adapters ask for pinned memory even on a CPU, which has none.
for name in ("sglang.srt.lora.layers", "sglang.srt.lora.backend.torch_backend"):
    import_module(name).torch = stand_in = ModuleType("torch")
    vars(stand_in).update(vars(torch), tensor=_unpinned(torch.tensor), zeros=_unpinned(torch.zeros))
torch.Tensor.pin_memory = lambda tensor: tensor


def _int8_product(rows, codes, scales, bias, *_):
    return torch.nn.functional.linear(rows, (codes * scales).to(rows.dtype), bias)


# Each of its quantised products is a compiled kernel. This one's stand-in leaves the rows unrounded.
int8 = import_module("sglang.srt.layers.quantization.compressed_tensors.schemes.compressed_tensors_w8a8_int8")
int8._amx_process_weight_after_loading = lambda layer, _: setattr(layer, "use_intel_amx_backend", True)
torch.ops.sgl_kernel.int8_scaled_mm_with_quant = _int8_product
# Of the two forms of latent attention, its plain torch backend computes only the absorbed one.
latent = import_module("sglang.srt.models.deepseek_common.attention_backend_handler")
latent.AttentionBackendRegistry.register("torch_native", lambda *_: latent.AttnForwardMethod.MLA)
# Gemma 4 then takes its own plain torch path, whose router's norm must be told that it has a scale.
gemma4 = import_module("sglang.srt.models.gemma4_causal")
gemma4._is_cpu, _fuse_scale = False, gemma4.Gemma4Router.fuse_scale
gemma4.Gemma4Router.fuse_scale = lambda router: (_fuse_scale(router), setattr(router.norm, "with_scale", True))
multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_start_method = lambda *_args, **_options: None  # SGLang would choose "spawn"
