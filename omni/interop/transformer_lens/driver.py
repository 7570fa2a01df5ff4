"""TransformerLens's `Driver` protocol, over a client."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from transformer_lens.model_bridge.driver_protocol import ForwardResult

from omni.client.client import Client
from omni.interop.transformer_lens.batch import PaddedBatch
from omni.interop.transformer_lens.edits import Edit, read_edits
from omni.interop.transformer_lens.hooks import HookTable, PatternHook, SiteHook
from omni.program.sites import LOGITS
from scheduling.capture import Layer


class ServerDriver:
    """Runs TransformerLens's forward calls as requests. It owns the client, and closes it."""

    provides_sequence_logits = True

    def __init__(self, client: Client, adapter: Any, tokenizer: Any) -> None:
        self.client, self.tokenizer = client, tokenizer
        self.bridge_config, self.architecture = adapter.cfg, adapter.cfg.architecture
        self.hooks = HookTable(adapter, client.info())
        self.supported_hook_points = frozenset(self.hooks.served)
        self.non_fireable_hook_points = self.hooks.unserved

    def forward(
        self,
        input_ids: Any = None,
        *,
        capture: Sequence[str] = (),
        intervene: Mapping[str, Any] | None = None,
        max_new_tokens: int = 1,
        return_logits: bool = True,
        attention_mask: Any = None,
        **unknown: Any,
    ) -> ForwardResult:
        if unknown:
            raise TypeError(f"the server can't honour {', '.join(unknown)}: leave it out, or use bridge.client")
        if max_new_tokens != 1:
            raise NotImplementedError(f"max_new_tokens is {max_new_tokens}, and must be 1: use bridge.client.generate")
        batch = PaddedBatch(self.client, input_ids, attention_mask)
        hooks = {name: self.hooks.served[self.hooks.find(name)] for name in capture}
        edits = _with_one_program(batch, read_edits(intervene or {}, self.hooks, *batch.tokens.shape))
        sites = [site for hook in hooks.values() for site in _sites_of(hook, batch)]
        rows = batch.run([*sites, LOGITS] if return_logits else sites, edits)
        captured = {}
        for name, hook in hooks.items():
            if isinstance(hook, PatternHook):
                captured[name] = batch.pattern(hook.block, rows)
            else:
                seen = self._rows_at(name, hook.site, rows[hook.site], batch, edits)
                captured[name] = seen.reshape(*batch.tokens.shape, *hook.row_shape)
        return ForwardResult(logits=rows.get(LOGITS), captured=captured)

    def supports(self, feature: str) -> bool:
        """The protocol's features all need the model in this process."""
        return False

    def close(self) -> None:
        self.client.close()

    def _rows_at(self, name: str, site: Layer, rows: np.ndarray, batch: PaddedBatch, edits: list[Edit]) -> np.ndarray:
        """A capture shows its site's edit, which a hook mustn't see if the edit is at a later hook of that site."""
        for index, edit in enumerate(edits):
            if edit.site == site and self.hooks.rank(name) < self.hooks.rank(edit.hook):
                return batch.run([site], edits[:index])[site]
        return rows


def _sites_of(hook: SiteHook | PatternHook, batch: PaddedBatch) -> list[Layer]:
    return batch.pattern_sites(hook.block) if isinstance(hook, PatternHook) else [hook.site]


def _with_one_program(batch: PaddedBatch, edits: Sequence[Edit]) -> list[Edit]:
    """A request's program has one list of positions. A scale at any others reads its rows first, and replaces them."""
    shared = next((edit.positions for edit in edits if edit.mode == "scale"), None)
    ready: list[Edit] = []
    for edit in edits:
        needs_rows = edit.mode == "scale" and edit.positions != shared
        ready.append(edit.as_replacement(batch.run([edit.site], ready)[edit.site]) if needs_rows else edit)
    return ready
