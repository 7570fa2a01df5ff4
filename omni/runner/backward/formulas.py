"""A program's formulas under autograd."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from omni.program.formula import Formula
from omni.program.operations import Accumulate, Binary, Constant, MovingAverage, Operation, Scan, Unary
from omni.runner.torch_device import TorchDevice

_ACCUMULATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "add": lambda rows: rows.cumsum(0),
    "multiply": lambda rows: rows.cumprod(0),
    "maximum": lambda rows: rows.cummax(0).values,
    "minimum": lambda rows: rows.cummin(0).values,
    "logaddexp": lambda rows: rows.logcumsumexp(0),
}


class AutogradDevice(TorchDevice):
    """Formulas run in torch here, even on a CPU."""

    def resident(self, constant: Constant) -> Tensor:
        """A CPU keeps a large constant packed for its kernels."""
        return self.upload(constant.values) if self.location.type == "cpu" else super().resident(constant)


def evaluate(
    formula: Formula, device: AutogradDevice, given: Mapping[int, Tensor], probed: Callable[[str, Tensor], Tensor]
) -> Tensor:
    """As `Formula.run`, on all the rows at once. Each value that has a name goes through `probed`."""
    num_rows, values = len(next(iter(given.values()))), list[Tensor]()
    for index, operation in enumerate(formula.operations):
        if index in given:
            value = given[index].float()
        elif isinstance(operation, Constant):
            value = device.resident(operation).expand(num_rows, *formula.shapes[index])
        else:
            value = _run(operation, device, *(values[at] for at in operation.inputs))
        for name in (name for name, at in formula.named.items() if at == index):
            value = probed(name, value)
        values.append(value)
    return values[-1].reshape(num_rows, formula.width)


def _run(operation: Operation, device: AutogradDevice, *inputs: Tensor) -> Tensor:
    if isinstance(operation, Scan):
        return _scanned(operation, *(each.double() for each in inputs)).float()
    function = operation.function if isinstance(operation, Unary | Binary) else None
    if function == "floor_divide":  # torch lacks its derivative, 0
        inputs = tuple(map(Tensor.detach, inputs))
    elif function in ("sqrt", "float_power"):  # a root's slope at 0 counts as 0, or the norm of zeros would give NaN
        base, *exponent = inputs
        is_steep = (base == 0) & (exponent[0] < 1 if exponent else True)
        inputs = base.where(~is_steep, base.detach()), *exponent
    result: Tensor = operation.run(device, *inputs)
    return result


def _scanned(scan: Scan, *inputs: Tensor) -> Tensor:
    if isinstance(scan, Accumulate):
        return _ACCUMULATIONS[scan.function](*inputs)
    if isinstance(scan, MovingAverage):

        def window_sums(rows: Tensor) -> Tensor:
            totals = rows.cumsum(0)
            return torch.cat([totals[: scan.window], totals[scan.window :] - totals[: -scan.window]])

        return window_sums(*inputs) / window_sums(torch.ones_like(*inputs))
    results = [inputs[0].new_zeros(())]
    for decay, row in zip(*inputs, strict=True):
        results.append(decay * results[-1] + row)
    return torch.stack(results[1:])
