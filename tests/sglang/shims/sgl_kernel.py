"""Stands in for SGLang's compiled kernels, which it imports even where it uses plain torch. None may be called."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_args, **_kwargs):
        raise NotImplementedError(f"SGLang called sgl_kernel.{name}, which the CPU test environment lacks")

    return refuse
