"""A checkpoint as one of transformers' own models."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.initialization import meta_device_safe_creation_ops, no_init_weights
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from omni.checkpoint import Checkpoint
from omni.kernels.quantized import QuantizedWeight
from omni.models.config import UnsupportedError, architecture, checkpoint_dtype, refusing
from omni.models.deferred import DeferredWeight, held, read_lately, resolved
from omni.models.live_weights import LiveWeights, Rounding
from omni.models.transformers.family import Family
from omni.models.weights import DummyWeights, StoredWeights, misshapen_tensor, missing_tensor

MODEL_CLASSES = {**MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, **MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
# What a checkpoint has around its language model, for media and speech.
_OTHER_PARTS = r"^(model\.|thinker\.)*\w*(vis(ion|ual)|image|video|audio|modal|projector|talker|2wav)"


class _StoredTensor:
    """transformers' loader reads a tensor by indexing it, once the model has a place for it."""

    def __init__(self, read: Callable[[], Tensor], is_kept: bool) -> None:
        self._read, self._is_kept = read, is_kept

    def __getitem__(self, index: Any) -> Tensor:
        return _deferred(self._read, self._is_kept)[index]


def _deferred(read: Callable[[], Tensor], is_kept: bool) -> Tensor:
    """Unless a matrix `is_kept`, it is read only for its shape now, and again whenever it is needed."""
    tensor = read()
    if tensor.ndim < 2 or not tensor.is_floating_point() or isinstance(tensor, QuantizedWeight):
        return tensor
    return DeferredWeight((lambda: tensor) if is_kept else read, tensor.shape, tensor.dtype, tensor.device)


def is_multimodal(checkpoint: Checkpoint, config: PreTrainedConfig) -> bool:
    is_known = config.model_type in MODEL_CLASSES or "auto_map" in checkpoint.config
    return is_known and checkpoint.has_processor and (checkpoint.folder / "tokenizer_config.json").exists()


def _builder_for(checkpoint: Checkpoint, config: PreTrainedConfig, trust_remote_code: bool) -> Callable[..., Any]:
    if config.is_encoder_decoder:
        return partial(transformers.AutoModelForSeq2SeqLM.from_config, config, trust_remote_code=trust_remote_code)
    names_causal_class = architecture(checkpoint) in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or names_causal_class
    if config.model_type in MODEL_CLASSES and (is_multimodal(checkpoint, config) or not is_causal):
        own = getattr(config, "thinker_config", config)  # of a model that also speaks, the part that reads and writes
        return partial(getattr(transformers, MODEL_CLASSES[own.model_type])._from_config, own)
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
        return partial(AutoModelForCausalLM.from_config, config, trust_remote_code=trust_remote_code)
    if names_causal_class:  # the text part of a larger model
        kind = getattr(transformers, architecture(checkpoint))
        is_own = isinstance(config, kind.config_class)
        return partial(kind._from_config, config if is_own else kind.config_class.from_pretrained(checkpoint.folder))
    raise UnsupportedError("transformers has no causal language model for it")


def load_pretrained(
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    live: LiveWeights,
    family: Family | None = None,
    *,
    dummy: bool,
    trust_remote_code: bool,
) -> tuple[PreTrainedModel, bool]:
    """The model, and whether its LM head is the checkpoint's. If not, the head is random, and must go unused.

    The weights of its products are deferred. If they are to be rounded, they stay unread until `hold_weights`.
    """
    kernels = live.kernels
    is_kept = live.rounding == Rounding() and kernels.device.type == "cpu"
    # Only eager attention applies everything that a model asks for; the fused kinds drop soft-capping.
    # The other kinds of experts would widen every expert in each trial run.
    options = {"dtype": kernels.dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    has_head = True
    with refusing(checkpoint, "loading it"), quiet():
        if family is None:
            build = partial(_builder_for(checkpoint, config, trust_remote_code), **options)
        else:
            options |= family.class_options
            build = partial(getattr(transformers, family.class_name)._from_config, family.config, **options)
        if dummy:
            with kernels.device, no_init_weights():
                model = build()
            model.tie_weights()
            draw = DummyWeights(kernels.device, checkpoint_dtype(checkpoint)).read
            _replace_weights(
                model, lambda name, each: _deferred(partial(draw, name, *each.shape), is_kept).to(each.dtype)
            )
        else:
            stored = StoredWeights(checkpoint, kernels.device)  # fetches and checks the files
            with torch.device("meta"), meta_device_safe_creation_ops():  # as `from_pretrained` builds one
                empty = build()
            model, has_head = _load_stored(checkpoint, stored, empty, options, is_kept, family, live.pooled_head_names)
        _settle(model, kernels.device)
        return model.to(kernels.device).eval().requires_grad_(False), has_head


def _load_stored(
    checkpoint: Checkpoint,
    stored: StoredWeights,
    empty: Any,
    options: Mapping[str, Any],
    is_kept: bool,
    family: Family | None,
    read_elsewhere: Container[str],
) -> tuple[Any, bool]:
    """Given the folder, transformers would keep its files mapped. It takes our coded tensors for floats."""
    vars(empty.config).pop("quantization_config", None)
    prefix, spare = (family.tensor_prefix, family.spare_tensors) if family else ("", ())
    names = [name for name in sorted(stored.unread) if name.startswith(prefix)]
    stored.unread -= {name for name in names if name in read_elsewhere}
    model, report = type(empty).from_pretrained(
        None,
        config=empty.config,
        state_dict={name.removeprefix(prefix): _StoredTensor(partial(stored.tensor, name), is_kept) for name in names},
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    # transformers fills such tensors with random numbers, and only warns.
    if report["mismatched_keys"]:
        raise misshapen_tensor(checkpoint.name, *min(report["mismatched_keys"]))
    missing, head = set(report["missing_keys"]), model.get_output_embeddings()
    head_keys = {
        key for name, each in model.named_modules() if each is head for key in head.state_dict(prefix=f"{name}.")
    }
    if missing and missing != head_keys:
        raise missing_tensor(checkpoint.name, min(missing - head_keys or missing))
    if (checkpoint.quantization_config or {}).get("quant_method") == "awq":
        _scale_activations(model, stored)
    if report["unexpected_keys"]:  # else the model's class lists all that it passed over as harmless
        expected = [*(model._keys_to_ignore_on_load_unexpected or ()), *spare]
        if model.config.model_type != checkpoint.config.get("model_type"):  # it is one part of the checkpoint
            expected.append(f"^(?!{re.escape(prefix)})" if prefix else _OTHER_PARTS)
        stored.check_all_read(lambda name: any(re.search(pattern, name) for pattern in expected))
    return model, not missing


def _settle(model: Any, device: torch.device) -> None:
    """Only what a product may take stays deferred. `Module.to` would move neither that nor quantised codes."""
    owners = filter(_may_be_product, model.modules())
    matrices = {
        id(each) for owner in owners for name, each in owner.named_parameters(recurse=False) if "bias" not in name
    }
    _replace_weights(model, lambda _, each: (each if id(each) in matrices else resolved(each)).to(device))
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        path, _, own = name.rpartition(".")
        model.get_submodule(path)._buffers[own] = resolved(buffer)


def _may_be_product(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D | nn.Embedding) or hasattr(module, "is_transposed")


def hold_weights(model: PreTrainedModel) -> None:
    """Read whatever is still deferred into memory. It keeps the dtype that it is stored in, unless it is a table."""
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    _replace_weights(model, lambda _, each: resolved(each) if id(each) in tables else held(each, each.dtype))
    read_lately.cache_clear()


def resolve_weights(module: nn.Module) -> Any:
    """Read whatever is still deferred into memory, as ordinary tensors."""
    _replace_weights(module, lambda _, each: resolved(each))
    return module


def _replace_weights(model: nn.Module, replace: Callable[[str, Tensor], Tensor]) -> None:
    """One at a time, so that each is freed before the next is made. Tied weights stay tied."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    for own in names.values():
        weight = model.get_parameter(own[0])
        if (new := replace(own[0], weight)) is not weight:
            new = nn.Parameter(new, requires_grad=False)
            for path, _, attribute in (name.rpartition(".") for name in own):
                setattr(model.get_submodule(path), attribute, new)


@contextmanager
def quiet() -> Iterator[None]:
    """Keep transformers' load reports and progress bars from burying a one-line refusal."""
    verbosity, showed_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if showed_progress:
            logging.enable_progress_bar()


class _ScaledActivation(nn.Module):
    """AWQ adds it where an MLP has no gate to fold `scales` into. The next layer's weights were multiplied by them."""

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act, self.scales = act, nn.Parameter(scales, requires_grad=False)

    def forward(self, rows: Tensor) -> Tensor:
        return self.act(rows) / self.scales


def _scale_activations(model: PreTrainedModel, stored: StoredWeights) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in sorted(stored.unread):
        path = name.removesuffix(".scales")
        if path != name and path in modules and not list(modules[path].parameters()):
            model.set_submodule(path, _ScaledActivation(modules[path], stored.tensor(name).to(model.dtype)))
