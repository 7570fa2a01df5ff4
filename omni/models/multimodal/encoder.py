"""Encodes a piece of media by running the model's own forward pass, up to where it calls its language model."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from transformers import PreTrainedModel

from omni.media.processor import Piece
from omni.models.config import UnsupportedError
from omni.models.interface import EncodedPiece
from omni.models.transformers.hooked import replace_forward
from omni.program.computation import CrossStates
from omni.runtime.scopes import setting

_TILES_AT_ONCE = {"cpu": 1, "cuda": 16}  # a CPU gains nothing from more, and their memory adds up
_pause: ContextVar[Callable[[], None]] = ContextVar("pause", default=lambda: None)


class _BodyCalled(Exception):
    """Carries the language model's arguments out of the forward pass."""


class ModelEncoder:
    """It has its own copy of the modules above the language model, so it can run beside a step, on another thread."""

    def __init__(self, model: PreTrainedModel, body: PreTrainedModel) -> None:
        """Call it before anything hooks the model."""
        self._dtype, self._device = model.dtype, model.device
        embeddings = model.get_input_embeddings()
        self._embeddings = _shallow_copy(embeddings)
        stand_in = _shallow_copy(body)
        stand_in._modules = {
            name: self._embeddings if each is embeddings else each
            for name, each in body.named_children()
            if not isinstance(each, nn.ModuleList)  # its blocks, which the tuned decoder frees
        }
        stand_in.forward = _raise_arguments
        self._model = _copy_down_to(model, {body: stand_in, model.get_output_embeddings(): None})
        self._stand_in = stand_in

    def tune(self) -> None:
        """Once the reference has run: fused attention in the towers, and tiles in small batches."""
        size = _TILES_AT_ONCE[self._device.type]
        for holder in (each for each in self._model.modules() if hasattr(each, "get_image_features")):
            holder.get_image_features = partial(_by_tiles, size, 1, holder.get_image_features)
        for tower in _towers(self._model, self._stand_in):
            if tower._supports_sdpa and tower.config is not self._stand_in.config:
                tower.config._attn_implementation = "sdpa"
            if next(iter(inspect.signature(tower.forward).parameters), None) == "pixel_values":
                replace_forward(tower, partial(_by_tiles, size, 0))

    def on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        def moved(value: Tensor) -> Tensor:
            return value.to(self._device, self._dtype if value.is_floating_point() else None)

        return tree_map_only(Tensor, moved, dict(inputs))

    def replaced_ids(self, token_ids: Tensor, rows: Tensor) -> set[int]:
        """The ids whose embeddings the model put other `rows` in place of."""
        return set(token_ids[(self._embeddings(token_ids) != rows).any(dim=1)].tolist())

    def encode(self, piece: Piece, pause: Callable[[], None]) -> EncodedPiece:
        try:
            with setting(_pause, pause):
                self._model(**self.on_device(piece.inputs), use_cache=False)
            raise UnsupportedError("its forward pass doesn't call its language model")
        except _BodyCalled as called:
            (arguments,) = called.args
        if (states := arguments.get("cross_attention_states")) is not None:
            rows = self._embeddings(arguments["input_ids"][:, piece.positions]).float().cpu().numpy()
            visible = piece.inputs["cross_attention_mask"][0, -1].numpy()
            return EncodedPiece(rows, None, CrossStates(states.float().cpu().numpy(), visible))
        layers = [arguments["inputs_embeds"][0, piece.positions], *(arguments.get("deepstack_visual_embeds") or ())]
        shifts, coordinates = None, arguments.get("position_ids")
        if coordinates is not None and coordinates.ndim == 3:
            own = torch.arange(piece.positions[0], piece.positions[-1] + 2, device=coordinates.device)
            shifts = (coordinates[:, 0, own] - own).float().cpu().numpy()
            shifts = shifts if shifts.any() else None
        return EncodedPiece(torch.stack(layers).float().cpu().numpy(), shifts)


def _raise_arguments(*_: Any, **arguments: Any) -> Any:
    raise _BodyCalled(arguments)


def _shallow_copy(module: Any) -> Any:
    own = copy.copy(module)
    vars(own).update({name: value.copy() for name, value in vars(module).items() if isinstance(value, dict)})
    return own


def _copy_down_to(module: nn.Module, stand_ins: Mapping[Any, Any]) -> Any:
    if module in stand_ins:
        return stand_ins[module]
    if not any(each in stand_ins for each in module.modules()):
        return module
    own = _shallow_copy(module)
    own._modules = {name: child and _copy_down_to(child, stand_ins) for name, child in module._modules.items()}
    return own


def _towers(module: nn.Module, body: nn.Module) -> Iterator[Any]:
    for child in module.children():
        if isinstance(child, PreTrainedModel) and body not in set(child.modules()):
            yield child
        elif child is not body:
            yield from _towers(child, body)


def _by_tiles(size: int, axis: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tiles lie on `axis`. Any other tensor that is not cut alike, such as a grid, may tie them together."""
    pixels = args[0] if args else kwargs.get("pixel_values")
    if not isinstance(pixels, Tensor) or pixels.ndim != 4 + axis or pixels.shape[-3] != 3 or pixels.shape[axis] <= size:
        return forward(*args, **kwargs)
    others = [each for each in tree_leaves((args, kwargs)) if not isinstance(each, bool | None)]
    tiled = [each for each in others if isinstance(each, Tensor) and each.ndim >= 3 + axis]
    if len(tiled) < len(others) or any(each.shape[axis] != pixels.shape[axis] for each in tiled):
        return forward(*args, **kwargs)

    def part(start: int, tensor: Tensor) -> Tensor:
        return tensor.split(size, axis)[start // size]

    outputs = []
    for start in range(0, pixels.shape[axis], size):
        _pause.get()()
        own_args, own_kwargs = tree_map_only(Tensor, partial(part, start), (args, kwargs))
        output = forward(*own_args, **own_kwargs)
        # Of a model's image features, only the pooled ones go on. The tower's own are many times as large.
        outputs.append(type(output)(pooler_output=output.pooler_output) if axis else output)
    return tree_map(lambda *parts: torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0], *outputs)
