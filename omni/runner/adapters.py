"""Puts a LoRA adapter on the device, beside the parts of the model that it changes."""

from collections.abc import Mapping
from hashlib import blake2b

import torch
from torch import Tensor

from omni.kernels.interface import MAX_RANK
from omni.loadables.lora import Lora
from omni.models.adapters import DeviceAdapter, ProductChange, TableChange
from omni.models.live_weights import LiveProduct, LiveWeights

_Factors = Mapping[str, tuple[Tensor, Tensor]]  # down and up, by the name of the weight that they add to


def load_adapter(lora: Lora, live: LiveWeights) -> DeviceAdapter:
    heads = [each for each in live.products if live.head_name in each.module_names] + live.pooled_head
    products = [each for each in live.products if each.takes_adapters or each in heads]
    norms = [each for each in live.norms.values() if each.takes_adapters]
    matrices = {name for each in products for name in each.module_names}
    matrices.update([live.input_table.name] if live.input_table else ())
    factors = _factors_of(lora, live, matrices)
    saved = _saved_by(lora, live, matrices.union(*(each.names for each in norms)))

    changes = {each: change for each in products if any(change := _product_change(each, factors, saved, live))}
    exchanges = {
        norm: live.tensor_exchanges(own)
        for norm in norms
        if (own := {name: saved[name] for name in norm.names if name in saved})
    }
    in_blocks = {name for each in changes if each not in heads for name in each.module_names}
    multiplied = [each for name in in_blocks for each in (*factors.get(name, ()), saved.get(name)) if each is not None]
    return DeviceAdapter(
        changes,
        exchanges,
        _table_change(factors, saved, live),
        changes_logits=bool(exchanges) or any(each in changes for each in heads),
        digest=adapter_digest(factors, saved),
        num_weights=sum(each.numel() for each in multiplied),
    )


def _factors_of(lora: Lora, live: LiveWeights, adaptable: set[str]) -> _Factors:
    factors = {}
    for module, down in lora.down.items():
        if (name := _name_in_model(f"{module}.weight", live, adaptable)) is None:
            continue
        if len(down) > MAX_RANK:
            raise ValueError(
                f"the adapter of {module} has rank {len(down)}, and the limit is {MAX_RANK}: merge it into the model"
            )
        if name in factors:
            raise ValueError(f"the adapter changes {name} twice, once as {module}")
        factors[name] = torch.tensor(down), torch.tensor(lora.up[module])
    return factors


def _saved_by(lora: Lora, live: LiveWeights, adaptable: set[str]) -> dict[str, Tensor]:
    """Whole tensors, by the name that each module which gets one has for it."""
    saved: dict[str, Tensor] = {}
    for arrays, follows_ties in (lora.base_weights, True), (lora.weights, False):
        for given, array in arrays.items():
            if (name := _name_in_model(given, live, adaptable)) is None:
                continue
            first_name = live.aliases.get(name, name)
            if array.shape != (shape := live.shapes[first_name]):
                raise ValueError(
                    f"the adapter has {given} as {list(array.shape)}, and this model as {list(shape)}: "
                    "if it added tokens, merge it into the model"
                )
            tied = [each for each in adaptable if live.aliases.get(each, each) == first_name]
            saved |= dict.fromkeys(tied if follows_ties else [name], torch.tensor(array))
    return saved


def _name_in_model(given: str, live: LiveWeights, adaptable: set[str]) -> str | None:
    """None for a part of a trainer's model that shapes no state, such as BERT's pooler."""
    if (name := live.module_name(given)) is None:
        if live.is_unused(given):
            return None
        raise ValueError(f"the adapter changes {given!r:.200}, which this model lacks: is it for another model?")
    # A module may have several paths. But the embeddings and the LM head stay two modules, even when they are tied.
    if name not in adaptable and live.head_name not in (name, live.aliases.get(name)):
        name = live.aliases.get(name, name)
    if name not in adaptable:
        raise ValueError(
            f"the adapter changes {given}, and only the language model's linear layers, norms, token embeddings and LM "
            "head can be adapted here, not its experts or media encoders: merge it into the model"
        )
    return name


def _product_change(
    product: LiveProduct, factors: _Factors, saved: Mapping[str, Tensor], live: LiveWeights
) -> ProductChange:
    low_rank = None
    if not factors.keys().isdisjoint(product.module_names):
        downs, ups = [], []
        for name, (outputs, inputs) in zip(product.module_names, product.shapes, strict=False):
            down, up = factors.get(name, (torch.empty(0, inputs), torch.empty(outputs, 0)))
            _check_sizes(name, down, up, inputs, outputs)
            downs.append(down)
            ups.append(up)
        low_rank = live.kernels.low_rank(downs, ups)
    has_saved = not saved.keys().isdisjoint(product.module_names)
    return ProductChange(low_rank, product.replaced_by(saved) if has_saved else None)


def _table_change(factors: _Factors, saved: Mapping[str, Tensor], live: LiveWeights) -> TableChange | None:
    if live.input_table is None or (name := live.input_table.name) not in {*factors, *saved}:
        return None
    device, low_rank = live.kernels.device, None
    if name in factors:
        down, up = factors[name]
        _check_sizes(name, down, up, *live.shapes[live.aliases.get(name, name)])
        low_rank = down.T.contiguous().to(device), up.T.to(device)
    replacement = saved[name].to(device, live.kernels.dtype) if name in saved else None
    return TableChange(live.input_table.scale, replacement, low_rank)


def _check_sizes(name: str, down: Tensor, up: Tensor, inputs: int, outputs: int) -> None:
    if (len(up), down.shape[1]) != (outputs, inputs):
        sizes = f"{down.shape[1]} to {len(up)} values, and this model's from {inputs} to {outputs}"
        raise ValueError(f"the adapter of {name.removesuffix('.weight')} goes from {sizes}: is it for another model?")


def adapter_digest(factors: _Factors, saved: Mapping[str, Tensor]) -> bytes:
    digest = blake2b(person=b"lora")
    for name in sorted({*factors, *saved}):
        tensors = [*factors.get(name, ()), *([saved[name]] if name in saved else ())]
        digest.update(repr((name, [each.shape for each in tensors])).encode())
        for each in tensors:
            digest.update(each.contiguous().numpy())
    return digest.digest()
