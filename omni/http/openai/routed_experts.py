"""A choice's `routed_experts`, in vLLM's form."""

import base64
import io

import numpy as np

from omni.client.chunks import Chunk
from omni.errors import RequestError, reraising
from omni.http.core.generation import OpenAiGeneration
from omni.http.core.service import Service
from omni.program.sites import ROUTED_EXPERTS
from scheduling.capture import Capture


class RoutedExperts:
    """Gathers one choice's, which go out whole with its last chunk."""

    def __init__(self, service: Service, body: OpenAiGeneration) -> None:
        self._info, self._start = service.info, body.routed_experts_prompt_start
        self._pieces: list[np.ndarray] = []

    @staticmethod
    def is_wanted(service: Service, body: OpenAiGeneration) -> bool:
        asked = body.return_routed_experts
        is_wanted = service.config.enable_return_routed_experts if asked is None else asked
        if body.routed_experts_prompt_start and not is_wanted:
            raise RequestError("routed_experts_prompt_start needs return_routed_experts")
        return is_wanted

    @staticmethod
    def capture(service: Service, own: Capture | None) -> Capture:
        """The request's own capture with the site added. A request has one, so it must be a plain one."""
        if own is not None and own.gradient_of is not None:
            raise RequestError("gradient_of doesn't go with return_routed_experts, which gives ids: set that to false")
        with reraising(ValueError, RequestError, "return_routed_experts"):
            service.info.site(ROUTED_EXPERTS)
            layers = [] if own is None else own.layer_names(service.info.num_layers)
        if own is not None and (own.project is not None or own != Capture(own.layers) or ROUTED_EXPERTS in layers):
            raise RequestError(
                "return_routed_experts goes only with a capture that lists other sites and sets nothing else: "
                f"set it to false, and capture the site {ROUTED_EXPERTS!r} instead"
            )
        return Capture([*layers, ROUTED_EXPERTS])

    def take(self, chunk: Chunk) -> str | None:
        """Removes them from the chunk. At its end, gives base64 of a `.npy` file of `[positions, layers, top_k]`."""
        if (rows := chunk.hidden.pop(ROUTED_EXPERTS, None)) is not None:
            self._pieces.append(rows[chunk.positions >= self._start].clip(min=0).astype(np.int32))  # 0 in a dense block
        if chunk.finish_reason is None or not self._pieces:
            return None
        ids, file = np.concatenate(self._pieces), io.BytesIO()
        shape = len(ids), self._info.num_layers, ids.shape[1] // self._info.num_layers
        counts = [width for site, width in self._info.sites.items() if site.startswith("router_logits.")]
        np.save(file, ids.reshape(shape).astype(np.min_scalar_type(max(counts, default=2**16) - 1)))
        return base64.b64encode(file.getvalue()).decode()
