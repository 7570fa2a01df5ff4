"""Updates of the weights. SGLang holds one version, so each waits for the requests that began before it."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import cached_property
from itertools import permutations, product
from math import prod

import numpy as np
from safetensors import safe_open
from torch import Tensor

from omni.backends.sglang.relay_client import RelayClient
from omni.backends.sglang.relay_messages import Weights
from omni.backends.step_loop import check_old_versions
from omni.checkpoint import Checkpoint
from omni.errors import ServerError
from omni.models.weights import shapes_no_state
from omni.models.weights_id import WeightDigests, short_name
from omni.runner.versions import as_saved
from omni.runtime.tensors import as_array, as_tensor

_LOADED_TOGETHER = (".q_a_proj.", ".kv_a_proj_with_mqa.")  # of latent attention. It would pass over one that came alone


class WeightUpdates:
    def __init__(self, relay: RelayClient, checkpoint: Checkpoint, digests: WeightDigests) -> None:
        self.digests = digests  # of the latest version
        self.version = 0  # that SGLang holds
        self._relay, self._checkpoint = relay, checkpoint
        self._waiting: deque[Weights] = deque()
        self._reply: Future[str | None] | None = None

    @cached_property
    def _stored(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The name and shape of each of the checkpoint's tensors, by its short name."""
        if self.digests.quantize or self.digests.stored.keys() & {"dummy", "quantization_config"}:
            raise ValueError(
                "update_weights is not supported on the SGLang backend for quantised or dummy weights: "
                "use --backend native"
            )
        if self._checkpoint.config.get("model_type") == "minicpm3":
            raise ValueError(
                "update_weights is not supported for MiniCPM3, since SGLang drops weights once it has them"
            )
        files = [safe_open(path, "np") for path in self._checkpoint.weight_files()]
        return {
            short_name(name): (name, tuple(file.get_slice(name).get_shape()))
            for file in files
            for name in file.offset_keys()
        }

    def num_weights(self) -> int:
        return 2 * sum(prod(shape) for _, shape in self._stored.values())  # with room for tied and unused ones

    def stage(self, arrays: Mapping[str, np.ndarray]) -> Callable[[], int]:
        """SGLang's loader passes over a name that it doesn't know, and can't undo half an update. So check all now."""
        tensors = {name: as_tensor(each) for name, each in arrays.items() if not shapes_no_state(name)}
        if unknown := {name: tensors.pop(name) for name in list(tensors) if self._own_name(name) not in self._stored}:
            tensors |= as_saved(self._checkpoint, unknown)
        named: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            if (own := self._own_name(name)) not in self._stored:
                raise ValueError(f"the model has no weight named {name!r:.200}")
            if tensor.shape != (shape := self._stored[own][1]):
                raise ValueError(f"{name} has the shape {list(tensor.shape)}, and the model's is {list(shape)}")
            if not tensor.to(self.digests.dtype).isfinite().all():
                raise ValueError(f"{name} holds NaN or infinity")
            if not named.setdefault(own, tensor).equal(tensor):
                raise ValueError(f"{name} is tied to another weight of this update, and their values differ")
        for own, (one, other) in product(named, permutations(_LOADED_TOGETHER)):
            if (partner := own.replace(one, other)) in self._stored and partner not in named:
                raise ValueError(f"SGLang loads {own} only together with {partner}: send both")
        changes = self.digests.digests_of(named)
        weights = Weights({self._stored[name][0]: as_array(each.contiguous()) for name, each in named.items()})

        def commit() -> int:
            check_old_versions(self.version, self.version + len(self._waiting))
            self._waiting.append(weights)
            self.digests = self.digests.updated(changes, {})
            return self.version + len(self._waiting)

        return commit

    def advance(self, is_in_use: Callable[[int], bool]) -> bool:
        """Whether SGLang has just taken a version."""
        if self._reply is None:
            if self._waiting and not is_in_use(self.version):
                _, self._reply = self._relay.submit(self._waiting[0])
            return False
        if not self._reply.done():
            return False
        if (error := self._reply.result()) is not None:
            raise ServerError(f"SGLang failed part of the way through an update of the weights: {error}")
        self._waiting.popleft()
        self._reply, self.version = None, self.version + 1
        return True

    def _own_name(self, name: str) -> str:
        """A tied LM head is stored as the embeddings."""
        if name.endswith("lm_head.weight") and short_name(name) not in self.digests.stored:
            return next((each for each in self._stored if each.endswith(("embed_tokens.weight", "wte.weight"))), name)
        return short_name(name)
