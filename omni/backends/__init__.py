"""What schedules and runs a model. Everything above this package is the same for every backend."""

from importlib import import_module

from omni.backends.interface import Backend, Host


def load_backend(host: Host) -> Backend:
    # Imported by name, since each backend has heavy dependencies that the others lack.
    backend: Backend = import_module(f"omni.backends.{host.config.backend}").load(host)
    return backend
