"""The encoder of one of transformers' encoder-decoders. Once it is set apart, the rest is a causal language model."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from omni.checkpoint import Checkpoint
from omni.kernels.interface import BLOCK_SIZE
from omni.kernels.upload import upload
from omni.models.config import UnsupportedError
from omni.models.interface import Visitor
from omni.models.live_weights import LiveWeights
from omni.models.transformers.blocks import find_blocks
from omni.models.transformers.hooked import HookedModel, LongRope, replace_forward
from omni.models.transformers.sites import find_sites
from omni.models.transformers.trace import TRIAL_SOURCE_LENGTH
from omni.models.transformers.whole_attention import attend_whole_in
from omni.program.sites import ENCODER, SiteTable, layer_site, split_site
from omni.program.source import EncoderInfo, Source
from scheduling.capture import FINAL


class EncoderHalf:
    def __init__(self, model: PreTrainedModel, folds: int) -> None:
        """From now on, the model's `input_ids` are its decoder's, and its source is that of trials."""
        self.module: Any = model.get_encoder()
        self.sites = SiteTable()
        self._model, self.folds, self._encoded = model, folds, None
        self._names: dict[str, str] = {}  # from the hooked encoder's own, to those that users know
        copies: dict[int, PreTrainedConfig] = {}
        for module in self.module.modules():  # the halves may share a config, and only the decoder's attention is paged
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                module.config = copies.setdefault(id(config), copy.deepcopy(config))
        first = len(self.module.get_input_embeddings().weight) // 4
        self.trial = Source(np.arange(first, first + TRIAL_SOURCE_LENGTH), BLOCK_SIZE, folds)
        model.get_input_embeddings = model.get_decoder().get_input_embeddings  # type: ignore[method-assign]
        replace_forward(model, self._run_decoder)

    def hook(self, live: LiveWeights) -> None:
        """Once its products are ours. After this, only `encode` may run it."""
        blocks, body = find_blocks(self._model, self.module)
        if body is not self.module:
            raise UnsupportedError("its encoder holds another model")
        self._hooked = HookedModel(body, blocks, body, live, LongRope(body, None))
        count = self._hooked.num_layers
        found, reached = find_sites(self._hooked), dict[str, int]()
        self._names = {layer_site(layer): f"{ENCODER}{layer}" for layer in range(count + 1)}
        self._names[layer_site(count + 1)] = ENCODER + FINAL
        self._names |= {name: ENCODER + name for name in found.widths if name in self._hooked.points}

        def note(site: str, rows: Tensor) -> Tensor:
            reached[site] = rows.shape[1]
            return rows

        attend_whole_in(self.module, live.kernels)
        self._encoded = self._run(self.trial, note, list(self._names))
        for name, width in reached.items():
            self.sites.add(self._names[name], width, found.heads.get(name))
        self.sites.altered = [ENCODER + name for name in found.altered]
        layers = {"embed": 0} | {str(layer - count - 1): layer for layer in range(count + 1)}
        for name in found.widths.keys() - self._hooked.points.keys():
            kind, block = split_site(name) or ("", 0)
            layers[name] = block + (kind == "resid_post")
        self.sites.aliases = {ENCODER + name: f"{ENCODER}{layer}" for name, layer in layers.items()}

    def info(self, checkpoint: Checkpoint, max_positions: int) -> EncoderInfo:
        files = (
            checkpoint.config.get("decoder_config", {}),
            checkpoint.config,
            checkpoint.read_json("generation_config.json", dict),
        )
        settings = {name: value for file in files for name, value in file.items() if value is not None}
        starts = (settings.get(name) for name in ("decoder_start_token_id", "bos_token_id"))  # as `generate` chooses
        if (start := next((each for each in starts if each is not None), None)) is None:
            raise UnsupportedError("its config names no decoder_start_token_id")
        prompt = [each for each in (start, settings.get("forced_bos_token_id")) if each is not None]
        return EncoderInfo(self._hooked.num_layers, prompt, BLOCK_SIZE, max_positions, self.folds)

    def encode(self, source: Source, visitor: Visitor, first_row: int) -> Any:
        """What the model takes as its `encoder_outputs`."""

        def visit(site: str, rows: Tensor) -> Tensor:
            if len(rows) != source.length:
                raise UnsupportedError("its encoder pads its rows, so they are not one for each position")
            name = self._names[site]
            return visitor.visit(name, rows.clone() if name in visitor.edited else rows, first_row)

        return self._run(source, visit, [own for own, name in self._names.items() if name in visitor.sites])

    def _run(self, source: Source, visit: Callable[[str, Tensor], Tensor], sites: list[str]) -> Any:
        given = upload(source.inputs, self._model.device)
        positions = torch.arange(source.length, device=given.device)
        ids, rows = (given, self._hooked.embed(given)) if given.ndim == 1 else (0 * positions, given)
        final, output = self._hooked.run(ids, rows.to(self._model.dtype), positions, visit, sites)
        output.last_hidden_state = final[None]
        return output

    def _run_decoder(self, forward: Callable[..., Any], input_ids: Tensor, **options: Any) -> Any:
        if self._encoded is None:
            return forward(input_ids.new_tensor([self.trial.token_ids]), decoder_input_ids=input_ids, **options)
        return forward(decoder_input_ids=input_ids, **{"encoder_outputs": self._encoded} | options)
