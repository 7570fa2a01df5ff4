"""Random weights, adapters and autoencoders, and what transformers and PEFT compute with them."""

import copy
import itertools
import re
import warnings
from functools import partial, reduce

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers.pytorch_utils import Conv1D

from omni import Clamp, Features
from tests.hooked_sites import run_hooked
from tests.model_types import load_reference, save_tiny_type

_GROUP = 32  # weights that share a scale under --quantize
_FINAL_NORMS = ("model.norm", "model.embedding_norm", "transformer.ln_f")


class Reference:
    """One tiny model, with every version of its weights. `folder` has the first."""

    def __init__(self, name, root, bits, seed, adapts_all=True):
        self._adapts_all = adapts_all  # or only the blocks' linear layers
        self._model = load_reference(save_tiny_type(name, root / "model")).requires_grad_(False)
        self._root, self._bits, self._count = root, bits, itertools.count()
        self._versions, self._models = [], {}
        self.num_layers = self._model.config.num_hidden_layers
        self.width = self._model.config.hidden_size
        self.names = [name for name, _ in self._model.named_parameters()]
        torch.manual_seed(seed)
        self.folder = self.save(self.train(self.names), root / "model")

    def train(self, names):
        """Makes the next version, in which these weights differ. Gives them as a server should get them."""
        sent, rounded = {}, {}
        for name in names:
            weight = self._model.get_parameter(name)
            sent[name], rounded[name] = self._roundable(name, weight * (1 + 0.3 * torch.randn_like(weight)))
        self._versions.append((self._versions[-1] if self._versions else {}) | rounded)
        return sent

    def save(self, weights, folder=None):
        folder = folder or self._root / f"weights-{next(self._count)}"
        self._with(weights).save_pretrained(folder)
        return folder

    def new_adapter(self, rng):
        """The folder of an adapter on some kinds of linear layer, and perhaps on the embeddings, the head or norms."""
        paths = {module: path for path, module in self._model.named_modules()}
        in_blocks = {module: path.rpartition(".")[2] for module, path in paths.items() if re.search(r"\.\d+\.", path)}
        linears = sorted({name for module, name in in_blocks.items() if isinstance(module, torch.nn.Linear | Conv1D)})
        norms = sorted({name for module, name in in_blocks.items() if "Norm" in type(module).__name__})
        tables = paths[self._model.get_input_embeddings()], paths[self._model.get_output_embeddings()]
        config = LoraConfig(
            r=rng.choice([1, 4, 9]),
            lora_alpha=rng.choice([2, 8]),
            target_modules=rng.sample(linears, rng.randint(1, len(linears)))
            + rng.sample(tables, rng.choice([0, 0, 1, 2]) * self._adapts_all),
            modules_to_save=[rng.choice(norms)] if rng.random() < 0.3 * self._adapts_all else None,
            use_rslora=rng.random() < 0.3,
            fan_in_fan_out=self._model.config.model_type == "gpt2",
            init_lora_weights=False,
        )
        folder = self._root / f"adapter-{next(self._count)}"
        with warnings.catch_warnings(action="ignore"):  # PEFT warns of tied tables
            get_peft_model(self._with({}), config).save_pretrained(folder, save_embedding_layers=False)
        return folder

    def new_features(self):
        encoder, decoder = torch.randn(self.width, 48) / 8, torch.randn(48, self.width) / 8
        return Features(encoder, torch.randn(48) / 4, decoder=decoder)

    def model(self, version, adapter):
        if (version, adapter) not in self._models:
            model = self._with(self._versions[version])
            with warnings.catch_warnings(action="ignore"):
                model = PeftModel.from_pretrained(model, adapter).get_base_model() if adapter else model
            self._models[version, adapter] = model.eval()
        return self._models[version, adapter]

    def run(self, token_ids, prompt_length, version=0, adapter=None, steers=(), features=None, heads=None):
        """The rows of every layer and site, and the logits. `heads` has how many each site has."""
        final_norm = next(path for path, _ in self._model.named_modules() if path in _FINAL_NORMS)
        places = {layer: f"resid_pre.{layer}" for layer in range(self.num_layers)}
        places |= {self.num_layers: f"resid_post.{self.num_layers - 1}", "final": final_norm}
        changes = {}
        for steer in steers:
            change = partial(_steered, steer, prompt_length, features, heads)
            changes.setdefault(places.get(steer.layer, steer.layer), []).append(change)
        edits = {site: partial(reduce, lambda rows, change: change(rows), own) for site, own in changes.items()}
        seen, logits = run_hooked(self.model(version, adapter), token_ids, edits, [final_norm])
        return seen | {layer: seen[place] for layer, place in places.items()}, logits.numpy()

    def _with(self, weights):
        model = copy.deepcopy(self._model)
        for name, weight in weights.items():
            model.get_parameter(name).copy_(weight)
        return model

    def _roundable(self, name, weight):
        """A weight near this one, and what --quantize must make of it."""
        module = self._model.get_submodule(name.rpartition(".")[0])
        is_table = module in (self._model.get_input_embeddings(), self._model.get_output_embeddings())
        is_rounded = is_table or isinstance(module, torch.nn.Linear | Conv1D) or ".experts." in name
        if not (self._bits and is_rounded and weight.ndim > 1) or name.endswith("gate.weight"):
            return weight, weight
        if isinstance(module, Conv1D):
            return (each.T.contiguous() for each in _near_grid(weight.T, self._bits))
        return _near_grid(weight, 8 if is_table else self._bits)


def _near_grid(weight, bits):
    """A matrix with only one best rounding, and that rounding. So the reference needs no quantiser."""
    if weight.shape[-1] % _GROUP:
        return weight, weight
    groups, center = weight.reshape(-1, _GROUP), 1 << (bits - 1)
    largest, where = groups.abs().max(dim=1, keepdim=True)
    scales = (largest / center).log2().round().exp2()  # float16 holds these exactly
    levels = (groups / scales).round().clamp(2 - center, center - 2).scatter(1, where, 0)
    noise = (torch.rand_like(levels) - 0.5).scatter(1, where, 0) * (0.6 if bits == 8 else 0.2)
    # At right angles to the levels, so that a scale fitted by least squares is the same scale.
    noise -= levels * (noise * levels).sum(1, keepdim=True) / levels.square().sum(1, keepdim=True).clamp(min=1)
    levels = levels.scatter(1, where, -center)
    return (((levels + offset) * scales).view(weight.shape) for offset in (noise, 0))


def positions_of(chosen, prompt_length, end):
    """Those before `end` that the option `positions` names."""
    named = {
        "all": range(end),
        "prompt": range(prompt_length),
        "generated": range(prompt_length, end),
        "last_prompt": [prompt_length - 1],
    }
    return [position for position in (named[chosen] if isinstance(chosen, str) else chosen) if position < end]


def columns_of(heads, num_heads, width):
    return np.arange(width).reshape(num_heads, -1)[list(heads)].flatten()


def activations(features, rows):
    return np.maximum(rows @ features.encoder + features.bias, 0)


def _steered(steer, prompt_length, features, heads, rows):
    rows, positions = rows.numpy().copy(), positions_of(steer.positions, prompt_length, len(rows))
    if isinstance(steer, Clamp):
        ids, values = list(steer.values), np.float32(list(steer.values.values()))
        rows[positions] += (values - activations(features, rows[positions])[:, ids]) @ features.decoder[ids]
        return torch.from_numpy(rows)
    width = rows.shape[1]
    columns = np.arange(width) if steer.heads is None else columns_of(steer.heads, heads[steer.layer], width)
    part = np.ix_(positions, columns)
    if steer.mode == "ablate":
        unit = steer.vector / np.linalg.norm(steer.vector, axis=-1, keepdims=True)
        rows[part] -= steer.scale * (rows[part] * unit).sum(axis=1, keepdims=True) * unit
    else:
        rows[part] = steer.scale * steer.vector + (rows[part] if steer.mode == "add" else 0)
    return torch.from_numpy(rows)
