"""Our kernels in transformers' own modules: for weight products, experts and norms, wherever that changes nothing."""

import contextlib
import inspect
import re
from collections.abc import Callable, Collection, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from omni.kernels import differentiable
from omni.kernels.interface import Kernels
from omni.kernels.quantized import QuantizedWeight, widened
from omni.models.deferred import DeferredWeight, held, read_lately, resolved, stored
from omni.models.findings import Findings
from omni.models.live_weights import Kind, LiveProduct, LiveWeights, Rounding, Source
from omni.models.transformers.hooked import cache_name
from omni.models.tuned.experts import GroupedExperts, Stack
from omni.models.tuned.parts import PartLoader

_ROUTER = re.compile(r"(^|[._])(gate|router)$")  # small, and one rounded score can change a row's experts

# An embedding keeps its own copy of the weight that it shares with an LM head.
_OWN_USES = nn.functional.linear, torch.addmm, nn.functional.embedding
_WIDENED_FOR_GOOD = 1 << 18  # the most weights of a quantised tensor that isn't worth widening in every step


def load_module(module_type: type[PreTrainedModel], config: PreTrainedConfig, parts: PartLoader) -> nn.Module:
    """One part of a checkpoint, such as a vision tower. `parts` names tensors as the module does."""
    with parts.kernels.device, no_init_weights():
        module: nn.Module = module_type._from_config(config, dtype=parts.kernels.dtype, attn_implementation="sdpa")
    module.eval().requires_grad_(False)
    for name, parameter in module.named_parameters():
        parameter.copy_(parts.source(name, *parameter.shape).tensor)
    replace_linears(module, parts.live)
    return module


def _is_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D)  # a subclass may compute something else


def shape_of(weight: Tensor) -> Tensor:
    """In place of a weight that a product now holds, since models read its dtype and shape."""
    return torch.empty(weight.shape, dtype=weight.dtype, device="meta")


class KernelLinear(nn.Module):
    def __init__(self, path: str, original: Any, live: LiveWeights, kind: Kind, *, rounds: bool = True) -> None:
        super().__init__()
        weight = Source(f"{path}.weight", original.weight)
        weight = weight._replace(part=Tensor.t) if isinstance(original, Conv1D) else weight
        biases = [] if original.bias is None else [Source(f"{path}.bias", original.bias)]
        self.product = live.product(kind, [weight], biases, rounds=rounds and not _ROUTER.search(path))
        self.weight = shape_of(original.weight)

    def forward(self, rows: Tensor) -> Tensor:
        return self.product(rows.reshape(-1, rows.shape[-1]).contiguous()).view(*rows.shape[:-1], -1)


class _KernelEmbedding(nn.Embedding):
    product: LiveProduct

    @classmethod
    def take_over(cls, module: nn.Embedding, product: LiveProduct) -> None:
        """It goes under any subclass, whose own `forward` may scale the rows."""
        own = type(module)
        module.__class__ = cls if own is nn.Embedding else type(own.__name__, (own, cls), {})
        module.product = product  # type: ignore[assignment]
        # Not on "meta", since a model's device is that of its first parameter.
        nothing = torch.zeros((), dtype=module.weight.dtype, device=module.weight.device)
        module.weight = nn.Parameter(nothing.expand(module.weight.shape), requires_grad=False)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.product.product.weight_rows(token_ids.flatten()).view(*token_ids.shape, -1)


def replace_linears(
    model: Any, live: LiveWeights, read_ids: Container[int] = (), head: Any = None, head_kind: Kind = "table"
) -> None:
    """`read_ids` are the ids of weights that other code reads, which must stay as they are."""
    paths = [path for path, module in model.named_modules(remove_duplicate=False) if _is_linear(module)]
    for path in paths:  # one at a time, so that each weight is freed as soon as it is packed
        module = model.get_submodule(path)
        # A layer that is kept in another dtype is kept so on purpose.
        is_own = _is_linear(module) and module.weight.dtype == live.kernels.dtype
        if is_own and not any(id(each) in read_ids for each in module.parameters()):
            kind: Kind = head_kind if module is head and module.bias is None else "linear"
            model.set_submodule(path, KernelLinear(path, module, live, kind))


class WeightReads(TorchFunctionMode):
    """While active, notes the tensors that are used in any other way than as a linear layer's own."""

    def __init__(self) -> None:
        self.tensor_ids: set[int] = set()

    def note_decoding(self, model: nn.Module) -> None:
        """Some models take another path for one row on a cache."""
        token_ids = torch.ones(1, 2, dtype=torch.long, device=next(model.parameters()).device)
        with contextlib.suppress(Exception):  # if it can't, the trial of each implementation says why
            output = model(input_ids=token_ids, use_cache=True)
            name = cache_name(model)
            model(input_ids=token_ids[:, :1], use_cache=True, **{name: getattr(output, name)} if name else {})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in _OWN_USES and any(isinstance(each, Tensor) for each in tree_leaves(result)):
            self.tensor_ids.update(id(each) for each in tree_leaves((args, kwargs)) if isinstance(each, nn.Parameter))
        return result


def standardize_linears(body: nn.Module) -> None:
    """Falcon's subclass only adds its bias in a second step, yet would keep its weights off our products."""
    for module in body.modules():
        if type(module).__name__ == "FalconLinear":
            module.__class__ = nn.Linear


def round_weights(model: Any, body: nn.Module, rounding: Rounding) -> dict[str, Callable[[Tensor], Tensor]]:
    """Before the model's own forward pass is recorded, so that the start-up check compares like with like.

    Gives what it did to each weight, by name.
    """

    def rounded(kind: Kind, is_transposed: bool, weight: Tensor) -> Tensor:
        return rounding(weight.mT, kind).mT.contiguous() if is_transposed else rounding(weight, kind)

    paths = {module: path for path, module in model.named_modules()}
    roundings: dict[str, Callable[[Tensor], Tensor]] = {}
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    is_tied, twins = head is not None and head.weight is table.weight, _sharing(model, table)
    for path, module in (*body.named_modules(), *[("head", head)] * (head is not None and not is_tied)):
        if _is_experts(module):
            names, is_transposed = _expert_weights(module), module.is_transposed
        elif (_is_linear(module) and not _ROUTER.search(path)) or module is table:
            names, is_transposed = ("weight",), isinstance(module, Conv1D)
        else:
            continue
        kind: Kind = "table" if module in (table, head) else "linear"
        for name in names:
            roundings[f"{paths[module]}.{name}"] = own = partial(rounded, kind, is_transposed)
            weight = getattr(module, name).detach()
            setattr(module, name, nn.Parameter(held(own(stored(weight)), weight.dtype), requires_grad=False))
    for module in *twins, *[head] * is_tied:
        module.weight = table.weight
    return roundings


def _sharing(model: nn.Module, table: Any) -> list[nn.Embedding]:
    """Each half of an encoder-decoder has its own module for one table."""
    return [each for each in model.modules() if isinstance(each, nn.Embedding) and each.weight is table.weight]


def replace_products(body: nn.Module, model: Any, live: LiveWeights, found: Findings, *, has_encoder: bool) -> None:
    """In the body and the LM head. No trial has shown how a media encoder uses its weights."""
    kernels, head, table = live.kernels, model.get_output_embeddings(), model.get_input_embeddings()
    read_ids = {id(model.get_parameter(name)) for name in found.read_weights}
    own = {id(each) for part in (body, head) if part is not None for each in (*part.parameters(), *part.buffers())}
    others = {name: each for name, each in (*model.named_parameters(), *model.named_buffers()) if id(each) not in own}
    first_names = {id(each): name for name, each in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    live.aliases = {name: first_names[id(each)] for name, each in named if name != first_names[id(each)]}
    is_coded = isinstance(table, nn.Embedding) and isinstance(table.weight, QuantizedWeight)
    takes_table = is_coded and id(table.weight) not in read_ids
    is_tied = head is not None and head.weight is table.weight
    kept_ids = {*read_ids, *map(id, others.values())} - ({id(table.weight)} if is_tied else set())
    replace_linears(model, live, kept_ids, head, "head" if found.has_bare_head else "table")
    if is_tied and id(table.weight) in read_ids:  # as in Gemma 4. The table keeps it anyway, so the head's name can too
        model.get_output_embeddings().weight = table.weight
    if takes_table:
        is_packed = is_tied and isinstance(head := model.get_output_embeddings(), KernelLinear)
        product = (
            head.product if is_packed else live.product("table", [Source(first_names[id(table.weight)], table.weight)])
        )
        for module in _sharing(model, table):
            _KernelEmbedding.take_over(module, product)
    members = set(body.modules())
    has_norm_kernel = kernels.dtype == torch.float32 and kernels.device.type == "cpu"
    for path, module in model.named_modules():
        if module not in members:
            continue
        if _is_experts(module):
            _group_experts(path, module, live)
            for name in _expert_weights(module):
                setattr(module, name, nn.Parameter(shape_of(getattr(module, name)), requires_grad=False))
        elif has_norm_kernel and type(module).__name__.endswith("RMSNorm"):
            _replace_norm(path, module, live)
    register_parameters(model, live, fixed=others if has_encoder else ())


def register_parameters(model: nn.Module, live: LiveWeights, fixed: Collection[str]) -> None:
    """Whatever no product has taken."""
    floats: dict[int, Tensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if tensor.is_meta or isinstance(module, _KernelEmbedding) or not tensor.is_floating_point():
            continue
        is_small = isinstance(tensor, QuantizedWeight) and tensor.numel() <= _WIDENED_FOR_GOOD
        if is_small or isinstance(tensor, DeferredWeight):
            if id(tensor) not in floats:  # or a tied weight would become two
                floats[id(tensor)] = nn.Parameter(widened(resolved(tensor)), requires_grad=False)
            tensor = floats[id(tensor)]
            setattr(module, attribute, tensor)
        if name in fixed or isinstance(tensor, QuantizedWeight):
            live.fix(name, tensor)
        else:
            live.tensor(Source(name, tensor))
    read_lately.cache_clear()  # or the last trial's experts would stay in memory twice


def _is_experts(module: nn.Module) -> bool:
    # transformers gives these attributes to the modules that follow its `ExpertsInterface`.
    return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)


def _expert_weights(module: Any) -> tuple[str, ...]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _replace_norm(path: str, module: Any, live: LiveWeights) -> None:
    """If it computes a plain RMS norm, with its weight or 1 more. Its seven operations take longer than ours does."""
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(weight, nn.Parameter) or weight.ndim != 1:  # a weightless norm may hold a buffer of any size
        return
    if eps is None or len(inspect.signature(module.forward).parameters) != 1:
        return
    sizes = torch.tensor([[1], [eps**0.5], [1e3]])
    rows = torch.randn(3, len(weight), generator=torch.Generator().manual_seed(0)) * sizes
    expected = module(rows[None])[0]
    for scales_of in (lambda values: values.float().clone(), lambda values: values.float() + 1):
        ours = live.kernels.add_rms_norm(rows, None, scales_of(weight), eps)
        if torch.allclose(ours, expected, rtol=1e-4, atol=1e-6):
            scales = live.tensor(Source(f"{path}.weight", weight, scales_of))
            module.forward = partial(_normed, live.kernels, scales, eps)


def _normed(kernels: Kernels, scales: Tensor, eps: float, hidden_states: Tensor) -> Tensor:
    if hidden_states.requires_grad:
        return differentiable.rms_norm(hidden_states, scales, eps)
    rows = hidden_states.reshape(-1, len(scales)).contiguous()
    return kernels.add_rms_norm(rows, None, scales, eps).view(hidden_states.shape)


def _group_experts(path: str, module: Any, live: LiveWeights) -> None:
    """transformers has grouped products too, but on most GPUs and dtypes torch runs those as a loop on the host."""

    def by_output(stacked: Tensor) -> Tensor:
        return stacked.mT if module.is_transposed else stacked

    def stack(name: str) -> Stack:
        product = live.product("linear", [Source(f"{path}.{name}", getattr(module, name), by_output)]).product
        biases = getattr(module, f"{name}_bias").detach() if module.has_bias else None
        return Stack.of(product, biases)

    first, second = map(stack, _expert_weights(module))
    activate = module._apply_gate if module.has_gate else module.act_fn
    module.forward = GroupedExperts(live.kernels, len(module.down_proj), first, activate, second)
