"""The versions of a model's weights that requests still run on, and the `weights_id` of each."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import torch
import transformers
from torch import Tensor

from omni.checkpoint import Checkpoint
from omni.models.config import architecture
from omni.models.live_weights import Exchange, LiveWeights
from omni.models.weights import shapes_no_state
from omni.models.weights_id import WeightDigests, short_name
from omni.runtime.tensors import as_tensor


class WeightVersions:
    """The model holds one version. Each other one is kept as the weights in which it differs from the next."""

    def __init__(
        self, live: LiveWeights, digests: WeightDigests, checkpoint: Checkpoint, on_moved: Callable[[], object]
    ) -> None:
        self._live, self._digests, self._checkpoint, self._on_moved = live, digests, checkpoint, on_moved
        self._held = self._latest = 0
        self._exchanges: dict[int, list[Exchange]] = {}  # between each version and the next

    @property
    def num_weights(self) -> int:
        live = self._live
        num_own = sum(live.shapes[name].numel() for name in (*live.shapes, *live.aliases.values()))
        return num_own + live.num_unused + num_own // 4  # with room for what is passed over, such as a value head

    def stage(self, arrays: Mapping[str, np.ndarray]) -> Callable[[], str]:
        """From any thread: check and pack an update. The result adds it as the next version, and gives its id."""
        tensors = {name: as_tensor(each) for name, each in arrays.items()}
        with torch.inference_mode():
            ready, prepare_rest = self._live.exchanges_for(tensors)
        changes = self._digests_of(tensors)

        @torch.inference_mode()
        def commit() -> str:
            self.hold(self._latest)
            self._exchanges[self._latest] = ready + prepare_rest()
            self._latest += 1
            self._digests = self._digests.updated(*changes)
            return self._digests.weights_id

        return commit

    @torch.inference_mode()
    def read(self, name: str) -> np.ndarray:
        """Between steps: one of the latest version's weights, in float32."""
        self.hold(self._latest)
        return self._live.read(name).numpy()

    def hold(self, version: int) -> None:
        if version == self._held:
            return
        steps = range(self._held, version) if version > self._held else reversed(range(version, self._held))
        with torch.inference_mode():
            moved = [exchange() for step in steps for exchange in self._exchanges[step]]
        self._held = version
        if any(moved):
            self._on_moved()

    def drop_before(self, version: int) -> None:
        self.hold(max(self._held, version))
        self._exchanges = {step: each for step, each in self._exchanges.items() if step >= version}

    def _digests_of(self, update: Mapping[str, Tensor]) -> tuple[dict[str, str], dict[str, str]]:
        """What makes the next `weights_id` the one that a launch from the updated checkpoint would have."""
        head_names = self._live.pooled_head_names
        tensors = {name: tensor for name, tensor in update.items() if name in head_names or not shapes_no_state(name)}
        stored, others = self._by_stored_name(tensors)
        if others:
            converted, unknown = self._by_stored_name(as_saved(self._checkpoint, others))
            if not unknown:
                stored, others = stored | converted, {}
        overlaid = {self._own_name(name): tensor for name, tensor in others.items()}
        return self._digests.digests_of(stored), self._digests.digests_of(overlaid)

    def _own_name(self, name: str) -> str:
        """One name for all the spellings of a weight, and for the weights that are tied to it."""
        return short_name(self._live.own_name(name) or name)

    def _by_stored_name(self, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The tensors that the checkpoint stores, under its names for them, and the others."""
        stored_names = defaultdict(list)
        for name in self._digests.stored:
            stored_names[self._own_name(name)].append(name)
        matches = {name: stored_names[self._own_name(name)] for name in tensors}
        stored = {match: tensor for name, tensor in tensors.items() for match in matches[name]}
        return stored, {name: tensor for name, tensor in tensors.items() if not matches[name]}


def as_saved(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> Mapping[str, Tensor]:
    """As `save_pretrained` would write them: it renames the tensors of some models, and splits their experts."""
    from transformers.core_model_loading import revert_weight_conversion  # it adds seconds to a launch

    kind = getattr(transformers, architecture(checkpoint), None)
    if kind is None or checkpoint.quantization_config:  # the checkpoint's own code, or coded tensors
        return tensors
    with torch.device("meta"):
        empty = kind._from_config(kind.config_class.from_dict(copy.deepcopy(checkpoint.config)))
    return revert_weight_conversion(empty, tensors)
