"""No kernel is trusted until it has matched plain torch on this device, at the model's own shapes.

A kernel is compiled for each shape, so it is checked when a shape is first used. The warm-up step does that.
"""

import logging
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from omni.kernels import plain
from omni.kernels.cuda.trials import TRIALS
from omni.kernels.errors import largest_error

logger = logging.getLogger(__name__)

Form = Callable[..., Any]
Forms = Mapping[str, Mapping[str, Form]]  # by operation, and then by a form's name, the fastest first

# Of a row's norm: four steps of each 16-bit type, which attention rounds after the softmax and at the end.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4 * 2**-10, torch.bfloat16: 4 * 2**-7}


class SelfCheck:
    """An operation has the name and the signature of its form in `omni.kernels.plain`."""

    def __init__(self, forms: Forms) -> None:
        self.faults: list[str] = []
        self._forms = forms
        self._chosen: dict[tuple[str, Hashable], Form] = {}  # by operation and shape
        self._used: dict[str, set[str]] = {}

    @property
    def in_use(self) -> dict[str, str]:
        """An operation has several forms if one passed only at some of the model's shapes."""
        return {operation: ", ".join(sorted(names)) for operation, names in self._used.items()}

    def form_for(self, operation: str, args: tuple[Any, ...]) -> Form:
        key = operation, TRIALS[operation].shape(*args)
        if (form := self._chosen.get(key)) is None:
            form = self._chosen[key] = self._choose(operation, args)
        return form

    def _choose(self, operation: str, args: tuple[Any, ...]) -> Form:
        failures, chosen = {}, ("plain", getattr(plain, operation))
        for name, form in self._forms.get(operation, {}).items():
            if (failure := _failure(operation, form, args)) is None:
                chosen = name, form
                break
            failures[name] = failure
        self._used.setdefault(operation, set()).add(chosen[0])
        for name, failure in failures.items():
            self.faults.append(f"{operation} by {name} {failure}, so its {chosen[0]} form is used, which is slower")
            logger.warning("self-check: %s", self.faults[-1])
        return chosen[1]


def _failure(operation: str, form: Form, args: tuple[Any, ...]) -> str | None:
    """Arguments are compared too, which finds both a wrong write and a stray one."""
    cases = TRIALS[operation].cases
    for given, same in zip(cases(*args), cases(*args), strict=True):
        wanted = tree_leaves((getattr(plain, operation)(*same), same))
        try:
            pairs = zip(tree_leaves((form(*given), given)), wanted, strict=True)
            for actual, expected in pairs:
                if isinstance(expected, Tensor) and actual is not expected:
                    error, allowed = largest_error(actual, expected), _TOLERANCES.get(expected.dtype, 0)
                    if not error <= allowed:
                        return f"differs from plain torch by {error:.2g} of a row's norm, and {allowed:.2g} is allowed"
        except torch.OutOfMemoryError:
            raise
        except Exception as fault:  # a compiler or another library can raise anything
            detail = str(fault).strip().partition("\n")[0]
            return f"failed with {type(fault).__name__}: {detail:.200}"
    return None
