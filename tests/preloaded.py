"""Imports what the product's child processes would spend most of their start on."""

from importlib import import_module

from omni.runtime.tuning import limit_spinning

limit_spinning()
for name in (
    "omni.server.model_server",
    "omni.backends.fake",
    "omni.backends.native",
    "omni.kernels.cpu.kernels",
    "omni.models.transformers_loader",
    "omni.guided.compiler",
    "omni.http.app",
    "omni.pipeline.serving.server",
    "uvicorn",
    "uvloop",
):
    import_module(name)
