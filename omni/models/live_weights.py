"""A loaded model's weights, by their names in transformers, to be adapted and replaced while it serves."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from omni.kernels import differentiable
from omni.kernels.callbacks import in_python
from omni.kernels.interface import Kernels, Product
from omni.kernels.quantized import QuantizedWeight, quantize, stored_bytes, widened
from omni.models.adapters import AdaptedRows, AdapterTrial, InputTable, Norm
from omni.models.deferred import stored
from omni.models.weights import shapes_no_state
from omni.runtime.scopes import replacing

Exchange = Callable[[], bool]  # trades old weights for new, or back. True if recorded steps are then stale
Kind = Literal["linear", "gated", "table", "head"]

# transformers' classes for one checkpoint differ in the modules that they put around its language model.
_WRAPPERS = re.compile(r"^((model|transformer|\w*berta?|mpnet|electra|language_model|text_model|thinker)\.)+")


@dataclass(frozen=True)
class Rounding:
    """What `--quantize` and `--dtype` do to a matrix as it is loaded."""

    bits: int | None = None
    to_bfloat16: bool = False

    def __call__(self, weight: Tensor, kind: Kind = "linear") -> Tensor:
        if self.bits and not isinstance(weight, QuantizedWeight):
            weight = quantize(weight, 8 if kind in ("table", "head") else self.bits)  # 4 bits there cost the most
        if self.to_bfloat16 and not isinstance(weight, QuantizedWeight):
            weight = weight.bfloat16()
        return weight


class Source(NamedTuple):
    """A named tensor, and the part of it that is meant."""

    name: str
    tensor: Tensor
    part: Callable[[Tensor], Tensor] = lambda tensor: tensor


class _Revision:
    """Stands for one version of a product's weights, for as long as anything can return to it."""


class LiveProduct:
    def __init__(
        self, owner: "LiveWeights", kind: Kind, weights: Sequence[Source], biases: Sequence[Source], rounds: bool
    ):
        sources = [*weights, *biases]
        values = [each.part(stored(each.tensor)) for each in sources]
        self.module_names = [each.name for each in sources]  # an adapter tells tied weights apart
        self.names = [owner.aliases.get(name, name) for name in self.module_names]
        self.shapes = [each.shape for each in values[: len(weights)]]
        self.takes_adapters = kind in ("linear", "gated")
        self._owner, self._kind, self._rounding = owner, kind, owner.rounding if rounds else Rounding()
        self._parts = [each.part for each in sources]
        self.product, self._biases = self._build(values, kind, self._rounding)
        self._revision = _Revision()

    def __call__(self, rows: Tensor) -> Tensor:
        if rows.requires_grad:
            return self._under_autograd(rows)
        return self.product(rows) if self._owner.adapted is None else in_python(self._adapted, rows)

    def _under_autograd(self, rows: Tensor) -> Tensor:
        out, adapted = differentiable.multiply(self.product, rows), self._owner.adapted
        for (low_rank, replacement), own in adapted.changes(self, rows) if adapted else ():
            if replacement is not None:
                out = out.index_copy(0, own, differentiable.multiply(replacement(), rows[own]))
            if low_rank is not None:
                out = out.index_add(0, *low_rank.dense()(rows, own))
        return differentiable.silu_mul(out) if self._kind == "gated" else out

    def _adapted(self, rows: Tensor) -> Tensor:
        assert self._owner.adapted is not None
        changes = list(self._owner.adapted.changes(self, rows))
        addends = [low_rank(rows, own) for (low_rank, replacement), own in changes if low_rank and not replacement]
        out = self.product(rows, addends)
        for (low_rank, replacement), own in changes:
            if replacement is not None:
                picked, every_row = rows[own], torch.arange(len(own), device=own.device)
                out.index_copy_(0, own, replacement()(picked, [low_rank(picked, every_row)] if low_rank else []))
        return out

    def replaced_by(self, tensors: Mapping[str, Tensor]) -> Callable[[], Product]:
        """For an adapter: a product of these tensors, by `module_names`, and else of the model's present ones."""
        given = [tensors.get(name) for name in self.module_names]
        kind: Kind = "gated" if self._kind == "gated" else "linear"
        if all(each is not None for each in given):
            whole, _ = self._build(self._filled_in(given), kind, Rounding())
            return lambda: whole
        built: WeakKeyDictionary[_Revision, Product] = WeakKeyDictionary()

        def product() -> Product:
            if self._revision not in built:
                built[self._revision], _ = self._build(self._filled_in(given), kind, Rounding())
            return built[self._revision]

        return product

    def exchange_for(self, tensors: Mapping[str, Tensor]) -> Exchange:
        values = self._filled_in([tensors.get(name) for name in self.names])
        (product, biases), revision = self._build(values, self._kind, self._rounding), _Revision()

        def exchange() -> bool:
            nonlocal revision
            self._revision, revision = revision, self._revision
            self._biases[:], biases[:] = biases[:], self._biases[:]
            return self.product.exchange(product)

        return exchange

    def copy_into(self, whole: Tensor, name: str) -> None:
        """Write what it holds of the tensor of that name."""
        for own, part, values in zip(self.names, self._parts, [*self.product.weights(), *self._biases], strict=True):
            if own == name:
                part(whole).copy_(widened(values))

    def _filled_in(self, given: Sequence[Tensor | None]) -> list[Tensor]:
        """It reads its own weights only if some are not given."""
        lacks_some = any(each is None for each in given)
        current = [*self.product.weights(), *self._biases] if lacks_some else []
        pairs = enumerate(zip(given, self._parts, strict=True))
        return [current[index] if tensor is None else part(tensor) for index, (tensor, part) in pairs]

    def _build(self, values: Sequence[Tensor], kind: Kind, rounding: Rounding) -> tuple[Product, list[Tensor]]:
        kernels, count = self._owner.kernels, len(self.shapes)
        weights = [rounding(each.detach().to(kernels.device), kind) for each in values[:count]]
        self._owner.has_integers |= any(isinstance(w, QuantizedWeight) and not w.coded.scheme.is_fp8 for w in weights)
        biases = [each.detach().to(kernels.device, kernels.dtype, copy=True) for each in values[count:]]
        if kind == "linear":
            return kernels.linear(weights, torch.cat(biases) if biases else None), biases
        build = {"gated": kernels.gated_linear, "table": kernels.linear, "head": kernels.head}[kind]
        return build(*weights), biases  # type: ignore[operator]


class LiveTensor:
    """It changes in place, so whatever holds it, a recorded step too, follows."""

    def __init__(self, source: Source, tensor: Tensor, rounded: Callable[[Tensor], Tensor]) -> None:
        self.names, self.tensor, self._part, self._rounded = [source.name], tensor, source.part, rounded

    def copy_into(self, whole: Tensor, name: str) -> None:
        self._part(whole).copy_(self.tensor)

    def exchange_for(self, tensors: Mapping[str, Tensor]) -> Exchange:
        spare = self._part(self._rounded(tensors[self.names[0]])).to(self.tensor, copy=True)

        def exchange() -> bool:
            old = self.tensor.clone()
            self.tensor.copy_(spare)
            spare.copy_(old)
            return False

        return exchange


class LiveWeights:
    def __init__(self, kernels: Kernels, rounding: Rounding = Rounding()) -> None:
        self.kernels = kernels
        self.rounding = rounding
        self.roundings: Mapping[str, Callable[[Tensor], Tensor]] = {}  # at load, for weights that no product holds
        self.factors: Mapping[str, float] = {}  # what the model's own code multiplied some weights by, once loaded
        self.has_integers = False  # whether `--int8-activations` has anything to apply to
        self.adapted: AdaptedRows | AdapterTrial | None = None  # of the rows that the products are now given
        self.products: list[LiveProduct] = []
        # What else an adapter may change. A norm is found by its module, or in our own code by its first tensor.
        self.norms: dict[object, Norm] = {}
        self.input_table: InputTable | None = None
        self.head_name: str | None = None
        self.pooled_head: list[LiveProduct] = []
        self.pooled_head_names: set[str] = set()  # of all its tensors, which `convert` doesn't know
        self.shapes: dict[str, torch.Size] = {}
        self.aliases: dict[str, str] = {}  # of tied or renamed weights
        self.unused: tuple[str, ...] = ()  # how the names begin of weights that an update may hold, but nothing runs
        self.num_unused = 0  # at most
        # From names as a checkpoint stores them to names in the model, where transformers renames or joins tensors.
        self.convert: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]] = lambda tensors: tensors
        self._tensors: dict[tuple[str, int], LiveTensor] = {}
        self._fixed: dict[str, Tensor] = {}

    @property
    def nbytes(self) -> int:
        tensors = [*(each.tensor for each in self._tensors.values()), *self._fixed.values()]
        return sum(each.product.nbytes for each in self.products) + sum(map(stored_bytes, tensors))

    def product(
        self, kind: Kind, weights: Sequence[Source], biases: Sequence[Source] = (), *, rounds: bool = True
    ) -> LiveProduct:
        for source in (*weights, *biases):
            self._registered(source)
        self.products.append(LiveProduct(self, kind, weights, biases, rounds))
        return self.products[-1]

    def linear(self, weight: Tensor) -> Product:
        """Rounded as its named products are, for a weight that nothing can change."""
        return self.kernels.linear(self.rounding(weight.detach()))

    def tensor(self, source: Source) -> Tensor:
        source = self._registered(source)
        tensor = source.part(source.tensor).detach()
        live = LiveTensor(source, tensor, partial(self._rounded, source.name))
        # A tied tensor comes twice, and two exchanges would undo each other.
        return self._tensors.setdefault((source.name, tensor.data_ptr()), live).tensor

    def fix(self, name: str, tensor: Tensor) -> None:
        """An update may hold this tensor only unchanged."""
        self.shapes[name], self._fixed[name] = tensor.shape, tensor

    @contextmanager
    def adapting(self, adapted: AdaptedRows | AdapterTrial | None) -> Iterator[None]:
        """Norms are hooked only meanwhile, and only those that change, since a hook slows every call."""
        norms = () if adapted is None else self.norms.values() if adapted.norms is None else adapted.norms
        with replacing(self, "adapted", adapted), ExitStack() as hooks:
            for module in (norm.module for norm in norms if norm.module is not None):
                hooks.enter_context(module.register_forward_hook(self._after_norm, with_kwargs=True, prepend=True))
            yield

    def normed(self, key: object, output: Tensor, run_again: Callable[[], Tensor]) -> Tensor:
        """A norm's output, with each row as its adapter would have it."""
        return output if self.adapted is None else self.adapted.normed(self.norms[key], output, run_again)

    def narrowed_to(self, rows: slice | Sequence[int]) -> AbstractContextManager[None]:
        """Around a call that gets only these of the rows."""
        return replacing(self, "adapted", self.adapted and self.adapted.take(rows))

    def as_for(self, row: int) -> AbstractContextManager[None]:
        """Around a call whose rows, however many, all belong to this row's request."""
        return replacing(self, "adapted", self.adapted and self.adapted.like(row))

    def own_name(self, name: str) -> str | None:
        """As `module_name`, but a tied weight has one name only."""
        own = self.module_name(name)
        return own and self.aliases.get(own, own)

    def module_name(self, name: str) -> str | None:
        """This model's name for a tensor, which may be named as in any of transformers' classes for its checkpoint."""
        return name if self.aliases.get(name, name) in self.shapes else self._by_bare_name.get(_bare(name))

    def is_unused(self, name: str) -> bool:
        """Whether a checkpoint, an update or an adapter may hold this tensor, although nothing here runs it."""
        return (_bare(name).startswith(self.unused) or shapes_no_state(name)) and self.module_name(name) is None

    def read(self, name: str) -> Tensor:
        """A weight as it is computed with, in float32 on the host."""
        own = self._known_name(name)
        whole = torch.full(self.shapes[own], torch.nan, dtype=torch.float32, device="cpu")
        holders: list[LiveProduct | LiveTensor] = [*self.products, *self._tensors.values()]
        if own in self._fixed:
            whole.copy_(widened(self._fixed[own]))
        for holder in holders:
            if own in holder.names:
                holder.copy_into(whole, own)
        if whole.isnan().any():
            raise ValueError(f"{name} isn't kept whole in a form that can be read back: read it from the checkpoint")
        return whole.div_(self.factors.get(own, 1))

    def tensor_exchanges(self, tensors: Mapping[str, Tensor]) -> list[Exchange]:
        """For tensors that no product holds."""
        named = {self.aliases.get(name, name): each for name, each in tensors.items()}
        return [each.exchange_for(named) for each in self._tensors.values() if each.names[0] in named]

    def exchanges_for(self, tensors: Mapping[str, Tensor]) -> tuple[list[Exchange], Callable[[], list[Exchange]]]:
        """From any thread: what an update needs. The second part reads the present weights, so it waits for a pause."""
        named: dict[str, Tensor] = {}
        tensors = {name: each for name, each in tensors.items() if not self.is_unused(name)}
        if not all(map(self.own_name, tensors)):
            apart = {name: tensors.pop(name) for name in self.pooled_head_names.intersection(tensors)}
            tensors = {**self.convert(tensors), **apart}
        for name, tensor in tensors.items():
            if factor := self.factors.get(self.own_name(name) or name):
                tensor = tensor.to(self.kernels.dtype) * factor
            own = self._check(name, tensor)
            if named.setdefault(own, tensor) is not tensor and not named[own].float().equal(tensor.float()):
                raise ValueError(f"{name} is tied to {own} in this model, and the update gives them different values")
        parts: list[LiveProduct | LiveTensor] = [*self.products, *self._tensors.values()]
        touched = [each for each in parts if any(name in named for name in each.names)]
        in_part = [each for each in touched if not all(name in named for name in each.names)]
        ready = [each.exchange_for(named) for each in touched if each not in in_part]
        return ready, lambda: [each.exchange_for(named) for each in in_part]

    @cached_property
    def _by_bare_name(self) -> dict[str, str]:
        names = {name for name in (*self.shapes, *self.aliases) if self.aliases.get(name, name) in self.shapes}
        counts = Counter(map(_bare, names))
        return {_bare(name): name for name in names if counts[_bare(name)] == 1}

    def _after_norm(self, module: torch.nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        return self.normed(module, output, partial(module.forward, *args, **kwargs))

    def _registered(self, source: Source) -> Source:
        name = self.aliases.get(source.name, source.name)
        self.shapes[name] = source.tensor.shape
        return source._replace(name=name)

    def _rounded(self, name: str, tensor: Tensor) -> Tensor:
        return widened(self.roundings[name](tensor.to(self.kernels.dtype))) if name in self.roundings else tensor

    def _known_name(self, name: str) -> str:
        if (own := self.own_name(name)) is None:
            close = difflib.get_close_matches(name[:200], self.shapes, n=1)
            hint = f"did you mean {close[0]!r}?" if close else "use the names in its state_dict() in transformers"
            raise ValueError(f"this model has no weight named {name!r:.200}: {hint}")
        return own

    def _check(self, name: str, tensor: Tensor) -> str:
        own = self._known_name(name)
        if tensor.shape != self.shapes[own]:
            raise ValueError(
                f"{name} has the shape {list(tensor.shape)}, and this model's has {list(self.shapes[own])}"
            )
        if (fixed := self._fixed.get(own)) is not None:  # an encoder's limits for clipping may be infinite
            if not widened(fixed).equal(self._rounded(own, tensor.to(fixed.device)).to(fixed.dtype)):
                raise ValueError(
                    f"{name} can't be changed while serving: it is a media encoder's, or is read in its coded form"
                )
        elif not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")
        return own


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name)
