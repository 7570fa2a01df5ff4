"""The products on AMX: on the registers themselves where the CPU has them, and otherwise on an emulator."""

import ctypes
import multiprocessing
import platform
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from omni.kernels.cpu import CpuKernels, amx, panel_tiles
from omni.kernels.cpu.panels import Layout


def check_products(emulator_path):
    emulator, is_emulated = ctypes.CDLL(emulator_path), not amx.is_available()
    emulator.install()
    amx.is_available = lambda: True
    torch.manual_seed(0)
    kernels, (gate, up), rows = (
        CpuKernels(torch.bfloat16),
        torch.randn(2, 300, 100).bfloat16() / 8,
        torch.randn(70, 100),
    )
    count = ctypes.c_long.in_dll(emulator, "num_products")
    count.value, rounded = 0, rows.bfloat16().double()
    plain = rounded @ gate.double().T
    gated = torch.nn.functional.silu(plain) * (rounded @ up.double().T)
    for product, expected in (kernels.linear(gate), plain), (kernels.gated_linear(gate, up), gated):
        torch.testing.assert_close(whole := product(rows), expected.float())
        for size in 1, 16, 17:
            assert torch.equal(product(rows[-size:]), whole[-size:])
    assert bool(count.value) == is_emulated


def test_products_equal_those_of_the_rounded_rows_in_any_batch(tmp_path):
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("cc"):
        pytest.skip("the emulator needs Linux on x86, and a C compiler")
    library, source = tmp_path / "amx.so", Path(__file__).with_name("amx_emulator.c")
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-o", library, source], check=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(check_products, str(library)).result()


def test_registers_that_give_a_wrong_product_are_not_used(monkeypatch, caplog):
    monkeypatch.setattr(amx, "is_available", lambda: True)
    monkeypatch.setattr(amx, "tile", lambda: panel_tiles.tile_for(Layout(torch.float16), False))
    monkeypatch.setattr(amx, "TILE_ROWS", 2)
    weight, rows = torch.randn(64, 64).bfloat16(), torch.randn(3, 64).bfloat16().float()
    torch.testing.assert_close(CpuKernels(torch.bfloat16).linear(weight)(rows), rows @ weight.float().T)
    assert "AMX gave a wrong product" in caplog.text
