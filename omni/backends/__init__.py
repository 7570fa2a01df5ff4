"""What schedules and runs a model. Everything above this package is the same for every backend."""

from importlib import import_module

from omni.backends.interface import Backend, BackendContext
from omni.runtime.tuning import hide_torchvision


def load_backend(context: BackendContext) -> Backend:
    if context.config.backend == "native" and not context.config.trust_remote_code:
        from omni.checkpoint import Checkpoint  # the fake backend needs no hub

        if not Checkpoint.open(context.config.model).has_processor:
            hide_torchvision()
    # Imported by name, since each backend has heavy dependencies that the others lack.
    backend: Backend = import_module(f"omni.backends.{context.config.backend}").load(context)
    return backend
