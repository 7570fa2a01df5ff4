"""Where each site lies among transformers' modules, and the hooks that visit it, in only the steps that need it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from omni.runtime.scopes import replacing

Visit = Callable[[Tensor], Tensor]  # gets rows, and gives the rows to go on from
ATTENTION_INPUTS = ("q", "k", "value")

_DIVERTED = "omni_diverted"
AttentionInterface.register(_DIVERTED, lambda module, *args, **kwargs: module.config.attend(module, *args, **kwargs))


class Point(NamedTuple):
    module: nn.Module
    # "product" is the result of the first weight product in the module. "stream" is the block's input plus its output.
    part: Literal["input", "output", "product", "stream", "q", "k", "value"]
    axis: int  # the positions', in that tensor
    scale: float = 1.0  # what the block multiplies that tensor by, to add it to the stream
    sharers: tuple[nn.Module, ...] = ()  # of keys or values: the later attention modules that read them too

    def hook(self, visit: Visit, num_rows: int, stream: Callable[[], Tensor]) -> contextlib.AbstractContextManager[Any]:
        """Has `visit` called while it is entered. `stream` gives the rows that entered the running block."""

        def change(tensor: Tensor, target: Tensor | None = None) -> Tensor:
            moved = tensor.movedim(self.axis, 0)
            if len(moved) != num_rows:  # it runs on some of the rows at a time, and start-up then withdraws the site
                return tensor
            rows = seen = moved.reshape(num_rows, -1)
            seen = seen if self.scale == 1 else seen * self.scale
            seen = seen + stream() if self.part == "stream" else seen
            if (edited := visit(seen)) is seen:
                return tensor
            if seen is not rows:  # as a difference, so that the rows that no one edits stay exactly as they are
                edited = rows + (edited - seen) / self.scale
            target = tensor.clone() if target is None or edited.requires_grad else target
            target.movedim(self.axis, 0).copy_(edited.reshape(moved.shape))
            return target

        if self.part == "input":
            return self.module.register_forward_pre_hook(
                lambda _, args, kwargs: with_input(args, kwargs, change(input_of(args, kwargs))), with_kwargs=True
            )
        if self.part == "product":
            return replacing(self.module, "forward", partial(_with_first_product, self.module.forward, change))
        if self.part in ATTENTION_INPUTS:
            return self._changing_heads(change, num_rows)
        return self.module.register_forward_hook(
            lambda _, __, output: change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])
        )

    @contextlib.contextmanager
    def _changing_heads(self, change: Callable[[Tensor, Tensor], Tensor], num_rows: int) -> Iterator[None]:
        """In place, since a model's own cache holds these keys and values, after those of earlier steps.

        Autograd allows no such change, so there each module that reads them is given the changed copy.
        """
        index, copies = ATTENTION_INPUTS.index(self.part), list[Tensor]()

        def attend_to_changed(attend: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if module is self.module:
                heads = args[index][:, :, -num_rows:]
                copies[:] = [] if (changed := change(heads, heads)) is heads else [changed]
            return attend(module, *args[:index], *copies, *args[index + len(copies) :], **kwargs)

        with contextlib.ExitStack() as diversions:
            for module in self.module, *self.sharers:
                diversions.enter_context(diverting_attention(module, attend_to_changed))
            yield


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def with_input(args: tuple[Any, ...], kwargs: dict[str, Any], tensor: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((tensor, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": tensor})


def uses_attention_interface(module: nn.Module) -> bool:
    forward = inspect.unwrap(type(module).forward)
    return hasattr(module, "config") and "ALL_ATTENTION_FUNCTIONS" in forward.__code__.co_names


def diverting_attention(module: nn.Module, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """`wrapper` gets the module's attention function, and then that function's arguments."""
    return replacing(module, "config", _DivertedConfig(module, wrapper))


class _DivertedConfig:
    """One module's view of the config. The model's masks are still made for the real attention function."""

    _attn_implementation = _DIVERTED

    def __init__(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        config: Any = module.config
        is_diverted = isinstance(config, _DivertedConfig)
        self._config: Any = config._config if is_diverted else config
        self._stages: list[Callable[..., Any]] = [*config._stages, wrapper] if is_diverted else [wrapper]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def attend(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        eager = inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")
        name = self._config._attn_implementation
        attend = eager if name == "eager" else ALL_ATTENTION_FUNCTIONS[name]
        for wrapper in reversed(self._stages):
            attend = partial(wrapper, attend)
        return attend(module, *args, **kwargs)


class _FirstProduct(TorchFunctionMode):
    def __init__(self, change: Visit) -> None:
        self._change: Visit | None = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is nn.functional.linear and self._change is not None:
            result, self._change = self._change(result), None
        return result


def _with_first_product(forward: Callable[..., Any], change: Visit, *args: Any, **kwargs: Any) -> Any:
    with _FirstProduct(change):
        return forward(*args, **kwargs)
