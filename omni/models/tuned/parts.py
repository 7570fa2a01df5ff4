"""Reads tensors into the products and vectors that our own model code is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from omni.kernels.interface import Kernels
from omni.kernels.quantized import widened
from omni.models.adapters import Norm
from omni.models.live_weights import Kind, LiveProduct, LiveWeights, Source
from omni.models.weights import Weights


@dataclass(frozen=True)
class PartLoader:
    stored: Weights
    live: LiveWeights
    # From the start of a name as asked for to its start in the checkpoint. The first that fits applies.
    prefixes: Mapping[str, str] = field(default_factory=dict)

    @property
    def kernels(self) -> Kernels:
        return self.live.kernels

    def __contains__(self, name: str) -> bool:
        return self.full_name(name) in self.stored

    def full_name(self, name: str) -> str:
        renamed = (stored + name[len(asked) :] for asked, stored in self.prefixes.items() if name.startswith(asked))
        return next(renamed, name)

    def within(self, prefix: str) -> Self:
        return replace(self, prefixes={"": self.full_name(prefix)})

    def vector(self, name: str, *shape: int) -> Tensor:
        source = self.source(name, *shape)
        return self.live.tensor(source._replace(tensor=widened(source.tensor).to(self.kernels.dtype)))

    def norm(self, names: Sequence[str], width: int) -> list[Tensor]:
        """The tensors that one call of a norm reads. `LiveWeights.normed` knows the norm by the first."""
        tensors = [self.vector(name, width) for name in names]
        self.live.norms[tensors[0]] = Norm([self.full_name(name) for name in names])
        return tensors

    def linear(self, widths: Mapping[str, int], inputs: int, *, biased: bool = False) -> LiveProduct:
        """One product for all the named modules, side by side."""
        weights = [self.source(f"{name}.weight", width, inputs) for name, width in widths.items()]
        biases = [self.source(f"{name}.bias", width) for name, width in widths.items() if biased]
        return self.live.product("linear", weights, biases)

    def product(self, kind: Kind, names: list[str], outputs: int, inputs: int) -> LiveProduct:
        return self.live.product(kind, [self.source(f"{name}.weight", outputs, inputs) for name in names])

    def source(self, name: str, *shape: int) -> Source:
        return Source(self.full_name(name), self.stored.read(self.full_name(name), *shape))
