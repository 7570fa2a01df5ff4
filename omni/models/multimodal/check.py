"""The start-up check that media, encoded a piece at a time, gives what the model's own forward pass does."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedModel, ProcessorMixin
from transformers.video_utils import VideoMetadata

from omni.kernels.interface import BLOCK_SIZE, PagedBatch, SequenceSpan
from omni.kernels.upload import upload
from omni.media.expansion import Item, splice
from omni.media.parts import Kind
from omni.media.processor import wants_special_tokens
from omni.models.config import UnsupportedError, reason_for
from omni.models.findings import MediaFindings
from omni.models.interface import Decoder, NoVisitor
from omni.models.multimodal.batch import embed
from omni.models.multimodal.encoder import ModelEncoder
from omni.models.multimodal.processor import Clip, PretrainedProcessor
from omni.models.transformers.parity import check_close
from omni.models.transformers.points import uses_attention_interface
from omni.program.computation import InputRows

_OPTIONS = {"split": False}  # tiles would only make it slower


@dataclass
class _Trial:
    text: str
    items: list[Any]
    token_ids: list[int] = field(default_factory=list)
    final: Tensor | None = None
    input_rows: list[InputRows] = field(default_factory=list)


class MediaCheck:
    def __init__(
        self, model: PreTrainedModel, body: PreTrainedModel, processor: ProcessorMixin, known: MediaFindings | None
    ) -> None:
        """Record the plain forward pass on each kind of media, before anything changes the model. If an earlier launch
        did, there are no trials."""
        self.processor, self.encoder = PretrainedProcessor(processor), ModelEncoder(model, body)
        self._bidirectional: set[nn.Module] = set()
        self._refusals: dict[Kind, str] = {}
        self._trials = {} if known else {kind: self._trial_of(kind, 2) for kind in self.processor.placeholders}

        def record(kind: Kind, trial: _Trial) -> None:
            try:
                self._record(model, body, kind, trial)
            except (ValueError, UnsupportedError):  # some processors take one piece, and some number theirs
                self.processor.lone_kinds.add(kind)
                self._trials[kind] = self._trial_of(kind, 1)
                self._record(model, body, kind, self._trials[kind])

        self._for_each(record)
        self.encoder.tune()
        self._for_each(self._encode)
        self.found = found = known or self._findings(model)
        self.processor.token_ids, self.processor.lone_kinds = found.token_ids, found.lone_kinds
        self.processor.bidirectional_kinds = set(found.bidirectional_kinds)
        self.bidirectional = set(map(model.get_submodule, found.bidirectional_modules))

    def verify(self, decoder: Decoder) -> None:
        """Leaves the processor with the kinds of media that pass."""
        self._for_each(lambda _, trial: _compare(decoder, trial))
        self.processor.settle(self._refusals)

    def _findings(self, model: nn.Module) -> MediaFindings:
        processor, pieces = self.processor, [each for trial in self._trials.values() for each in trial.input_rows]
        return MediaFindings(
            processor.token_ids,
            processor.lone_kinds,
            processor.bidirectional_kinds,
            bidirectional_modules={path for path, module in model.named_modules() if module in self._bidirectional},
            needs_only_rows=not any(
                len(each.content) > 1 or each.shifts is not None or each.bidirectional for each in pieces
            ),
            needs_cross_attention=any(each.cross for each in pieces),
            rope_axes=max((len(each.shifts) for each in pieces if each.shifts is not None), default=0),
        )

    def _for_each(self, action: Callable[[Kind, _Trial], None]) -> None:
        for kind, trial in list(self._trials.items()):
            try:
                action(kind, trial)
            except torch.OutOfMemoryError:
                raise
            except Exception as fault:  # a model's code can raise anything
                self._refusals[kind] = reason_for(fault, "a trial run")
                del self._trials[kind]

    def _trial_of(self, kind: Kind, count: int) -> _Trial:
        """Two pieces, since the second's place depends on the first."""
        rng = np.random.default_rng(0)
        items: list[Any] = [
            Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)) for size in ((64, 96), (96, 64))
        ]
        if kind == "video":
            metadata = VideoMetadata(2, fps=1.0, width=96, height=64, duration=2.0, frames_indices=[0, 1])
            items = [Clip(frames, metadata) for frames in rng.integers(256, size=(2, 2, 64, 96, 3), dtype=np.uint8)]
        elif kind == "audio":
            items = list(rng.uniform(-0.3, 0.3, (2, self.processor.part(kind).sampling_rate)).astype(np.float32))
        word = {"type": "text", "text": " and this "}
        text = self.processor.render([word, self.processor.placeholders[kind].part] * count + [word])
        return _Trial(text, items[:count])

    def _record(self, model: PreTrainedModel, body: PreTrainedModel, kind: Kind, trial: _Trial) -> None:
        inputs = self.encoder.on_device(self.processor.run(trial.text, kind, trial.items, _OPTIONS)[0])
        token_ids, replaced = inputs["input_ids"][0], set()

        def enter(_: nn.Module, __: Any, arguments: dict[str, Any]) -> None:
            if arguments.get("inputs_embeds") is not None:
                replaced.update(self.encoder.replaced_ids(token_ids, arguments["inputs_embeds"][0]))
            elif arguments.get("cross_attention_states") is not None:
                if len(trial.items) > 1:
                    raise UnsupportedError("its cross-attention is served for one piece a prompt")
                replaced.add(self.processor.tokenizer.convert_tokens_to_ids(self.processor.placeholders[kind].token))
            if not replaced:
                raise UnsupportedError(
                    "its language model gets media neither as input rows nor as cross-attention states"
                )

        def attend(module: nn.Module, _: Any, arguments: dict[str, Any]) -> None:
            first = next(at for at, token_id in enumerate(token_ids.tolist()) if token_id in replaced)
            mask = arguments.get("attention_mask")
            is_square = isinstance(mask, Tensor) and mask.shape[-2:] == (len(token_ids),) * 2
            if is_square and arguments["attention_mask"][0, 0, first, first + 1] == 0:
                self._bidirectional.add(module)
                self.processor.bidirectional_kinds.add(kind)

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(body.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(body.register_forward_hook(lambda _, __, out: setattr(trial, "final", out[0][0])))
            for module in filter(uses_attention_interface, body.modules()):
                hooks.enter_context(module.register_forward_pre_hook(attend, with_kwargs=True))
            model(**inputs, use_cache=False)
        trial.token_ids = token_ids.tolist()
        self.processor.token_ids |= replaced
        trial.input_rows = self._splice(kind, trial)

    def _splice(self, kind: Kind, trial: _Trial) -> list[InputRows]:
        processor, tokenizer = self.processor, self.processor.tokenizer
        items = [Item(kind, processor.prepare_decoded(kind, each, _OPTIONS), b"") for each in trial.items]
        add_special_tokens = wants_special_tokens(trial.text, tokenizer.bos_token)
        encode = partial(tokenizer.encode, add_special_tokens=add_special_tokens)
        spliced = splice(trial.text, items, processor, encode)
        if spliced.token_ids != trial.token_ids:
            raise UnsupportedError("its processor writes other tokens for a whole chat than for its pieces alone")
        return list(spliced.input_rows)

    def _encode(self, _kind: Kind, trial: _Trial) -> None:
        trial.input_rows = [self.encoder.encode(each.content, lambda: None).placed(each) for each in trial.input_rows]


def _compare(decoder: Decoder, trial: _Trial) -> None:
    """In two steps, so that the second reads the first from the cache."""
    assert trial.final is not None
    length, device = len(trial.token_ids), trial.final.device
    cut, num_blocks, finals = trial.input_rows[0].positions[-1] + 2, -(-length // BLOCK_SIZE), []
    decoder.allocate_cache(num_blocks)
    if decoder.recurrent is not None:
        decoder.recurrent.allocate(1)
        decoder.recurrent.copy(None, 0)
    token_ids = torch.tensor(trial.token_ids, dtype=torch.int32, device=device)
    tables = torch.arange(num_blocks, device=device)[None]
    for first, end in (0, cut), (cut, length):
        span = SequenceSpan(first, end - first, 0)
        given, batch = [(trial.input_rows, span)], PagedBatch.of([span], tables, token_ids[first:end])
        finals.append(decoder.forward(*embed(decoder, given, batch, partial(upload, device=device)), NoVisitor()))
    check_close("with media", "the final layer", torch.cat(finals), trial.final, trial.final.dtype)
