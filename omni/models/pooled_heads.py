"""What turns one pooled row into a result: a classifier's head, or sentence-transformers' Dense modules.

Each is read apart from the model, which then runs as it would without one.
"""

import copy
import posixpath
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from omni.checkpoint import Checkpoint
from omni.models.config import UnsupportedError
from omni.models.live_weights import LiveProduct, LiveWeights, Source
from omni.models.pooling import Dense, Mode, Pooling
from omni.models.transformers.products import KernelLinear
from omni.models.weights import DummyWeights, Weights
from omni.program.model_sites import Activation, PooledHead

_ACTIVATIONS: dict[str | None, Activation] = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}
_BY_PROBLEM: dict[str | None, Activation] = {"regression": "none", "multi_label_classification": "sigmoid"}
_PROBE_ROWS = 5


class LoadedHead(NamedTuple):
    run: Callable[[Tensor], Tensor]  # from `[rows, final width]` to float32 `[rows, width]`
    mode: Mode
    info: PooledHead


class _GivenRows(nn.Module):
    """Stands in a classifier for its encoder or decoder. BERT and its kin keep a part of their head in there."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.pooler: Any = getattr(body, "pooler", None)
        self.pooler_activation = getattr(body, "pooler_activation", None)  # ALBERT's
        self.rows = torch.empty(0)

    def forward(self, *_: Any, **given: Any) -> Any:
        for name in given.keys() - {"input_ids", "attention_mask"}:
            if isinstance(given[name], Tensor):
                raise UnsupportedError(f"its head changes how the rest of it runs, by {name}")
        if self.pooler_activation is not None:
            pooled = self.pooler_activation(self.pooler(self.rows[:, 0]))
        else:
            pooled = None if self.pooler is None else self.pooler(self.rows)
        return BaseModelOutputWithPoolingAndCrossAttentions(self.rows, pooled)


@torch.no_grad()
def load_classifier(config: PreTrainedConfig, weights: Weights, live: LiveWeights, pooling: Pooling) -> LoadedHead:
    """transformers' own class, in which each row is a text of one token."""
    kernels, kind = (
        live.kernels,
        getattr(transformers, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES[config.model_type]),
    )
    with torch.device("meta"):
        model = kind._from_config(copy.deepcopy(config), dtype=kernels.dtype).eval()
    setattr(model, model.base_model_prefix, body := _GivenRows(model.base_model))
    for name, empty in list(model.named_parameters()):
        path, _, own = name.rpartition(".")
        tensor = weights.read(name, *empty.shape)
        if type(module := model.get_submodule(path)) is not nn.Linear:
            tensor = live.tensor(Source(name, tensor.to(kernels.dtype)))
        setattr(module, own, nn.Parameter(tensor, requires_grad=False))
    for path, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            model.set_submodule(path, linear := KernelLinear(path, module, live, "linear", rounds=False))
            live.pooled_head.append(linear.product)
    text = model.config.get_text_config()
    pad_token_id, text.pad_token_id = getattr(text, "pad_token_id", None), -1  # so that no row counts as padding
    model.config.pad_token_id = -1

    def run_texts(rows: Tensor) -> Tensor:
        body.rows, ones = rows, torch.ones(rows.shape[:2], dtype=torch.long, device=rows.device)
        logits: Tensor = model(input_ids=ones, attention_mask=ones).logits.float()
        body.rows = rows.new_empty(0)
        return logits

    width = getattr(text, "word_embed_proj_dim", text.hidden_size)
    mode, reads_mean = _pooling_of(
        run_texts, DummyWeights(kernels.device, kernels.dtype).read("rows", _PROBE_ROWS, width)
    )
    labels = [str(label) for _, label in sorted((config.id2label or {}).items())]
    info = PooledHead(len(labels), reads_mean, labels, _activation(config, pooling), pad_token_id)
    return LoadedHead(lambda rows: run_texts(rows[:, None]), mode, info)


def _pooling_of(run_texts: Callable[[Tensor], Tensor], rows: Tensor) -> tuple[Mode, bool]:
    """The one that gives what the head makes of a whole text, and whether a mean is taken before the head."""
    rows = rows * rows.shape[1] ** 0.5
    each, of_mean = run_texts(rows[:, None]), run_texts(rows.mean(0)[None, None])[0]
    candidates: dict[tuple[Mode, bool], Tensor] = {
        ("first", False): each[0],
        ("last", False): each[-1],
        ("mean", False): each.mean(0),
        ("mean", True): of_mean,
    }
    errors = (torch.stack(list(candidates.values())) - run_texts(rows[None])).norm(dim=1)
    if not errors.min() <= errors.max() / 20:
        raise UnsupportedError("its head reads neither the first row, the last nor their mean")
    return list(candidates)[int(errors.argmin())]


def _activation(config: PreTrainedConfig, pooling: Pooling) -> Activation:
    """As sentence-transformers' files name it, or else as the model was trained."""
    older = getattr(config, "sbert_ce_default_activation_function", None)
    if (path := pooling.activation or getattr(config, "sentence_transformers", {}).get("activation_fn", older)) is None:
        return _BY_PROBLEM.get(config.problem_type, "sigmoid" if config.num_labels == 1 else "softmax")
    if (name := _name_in_torch(path)) not in _ACTIVATIONS:
        raise UnsupportedError(f"its scores go through {path}, and only Identity, Sigmoid and Softmax are applied here")
    return _ACTIVATIONS[name]


def load_dense(checkpoint: Checkpoint, pooling: Pooling, live: LiveWeights, *, dummy: bool) -> LoadedHead:
    steps = [_dense_step(checkpoint, path, dense, live, dummy) for path, dense in pooling.dense]

    def run(rows: Tensor) -> Tensor:
        for step in steps:
            rows = step(rows.contiguous())
        return rows.float()

    return LoadedHead(run, pooling.mode, PooledHead(pooling.dense[-1][1].out_features, pooling.mode == "mean"))


def _dense_step(
    checkpoint: Checkpoint, path: str, dense: Dense, live: LiveWeights, dummy: bool
) -> Callable[[Tensor], Tensor]:
    shapes: dict[str, Sequence[int]] = {"linear.weight": (dense.out_features, dense.in_features)}
    shapes |= {"linear.bias": (dense.out_features,)} if dense.bias else {}
    if projects := dense.use_residual and dense.in_features != dense.out_features:
        shapes["residual.weight"] = shapes["linear.weight"]
    if dummy:
        draw = DummyWeights(live.kernels.device, torch.float32).read
        tensors = {name: draw(f"{path}.{name}", *shape) for name, shape in shapes.items()}
    else:
        checkpoint.fetch([file := posixpath.join(path, "model.safetensors")])
        if not (checkpoint.folder / file).is_file():
            raise UnsupportedError(f"it lacks {file}: load it in sentence-transformers, and save it again")
        tensors = load_file(checkpoint.folder / file)
        if {name: tuple(each.shape) for name, each in tensors.items()} != shapes:
            raise UnsupportedError(f"{file} doesn't hold just what its config calls for, which is {shapes}")
    kind = getattr(nn.modules.activation, name := _name_in_torch(dense.activation_function) or "", None)
    activate = nn.Identity() if name == "Identity" else kind() if isinstance(kind, type) else None
    if activate is None or list(activate.parameters()):
        raise UnsupportedError(f"its {path} has the activation {dense.activation_function}, which isn't torch's own")

    def product(module: str) -> LiveProduct:
        own = [Source(f"{path}.{name}", tensors[name]) for name in shapes if name.startswith(module)]
        live.pooled_head.append(live.product("linear", own[:1], own[1:], rounds=False))
        return live.pooled_head[-1]

    linear, residual = product("linear"), product("residual") if projects else nn.Identity()
    return lambda rows: activate(linear(rows)) + residual(rows) if dense.use_residual else activate(linear(rows))


def _name_in_torch(path: str) -> str | None:
    return path.rpartition(".")[2] if path.startswith("torch.nn.") else None
