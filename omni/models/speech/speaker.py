"""A model that speaks is a decoder whose step yields a *frame*: several codes of a codec, or one latent.

Its sequence has a token for each frame, which only stands for it. The frame itself makes that position's input row.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from omni.config import ServerConfig
from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.kernels.upload import upload
from omni.media.prompter import Encoded
from omni.models.config import UnsupportedError
from omni.models.interface import Model
from omni.models.live_weights import LiveWeights
from omni.models.speech.codec import Codec, CodecStream
from omni.models.transformers.family import Family
from omni.models.transformers.hooked import cache_name
from omni.models.transformers.pretrained import resolve_weights
from omni.options.speech import SpeechInfo
from omni.transport.messages import CHAT_OPTIONS, Options, Prompt


@dataclass(eq=False)
class Utterance(ABC):
    """One request on its way to sound."""

    start: int  # the position of its first frame, in the whole sequence
    stream: CodecStream
    frames: list[np.ndarray] = field(default_factory=list, init=False)  # as the model reads them back

    @abstractmethod
    def take(self, frame: np.ndarray) -> int:
        """Keep the next frame, and give the stream whatever it completes. Gives the token that stands for it."""


class Draw(Protocol):
    """By each request's own options and seed. A `salt` tells one step's draws apart."""

    options: np.ndarray  # of `SAMPLING_DTYPE`

    def tokens(self, logits: Tensor) -> Tensor:
        """As for any model, with penalties."""

    def codes(self, logits: Tensor, salt: int, settings: Mapping[str, float] = {}) -> Tensor:
        """From `[rows, width]` or `[rows, codebooks, width]`. `settings` override those of all but greedy rows."""

    def normal(self, width: int) -> np.ndarray: ...


class FrameStep(NamedTuple):
    """The rows of a step that each yield a frame."""

    utterances: Sequence[Any]
    rows: np.ndarray  # of the batch
    states: Tensor  # the final ones
    logits: Tensor
    num_left: np.ndarray  # how many frames each may have after this one
    draw: Draw


class Speaker(Family):
    job = "speaks a text"
    refused_options: Collection[str] = (
        *("min_tokens", "presence_penalty", "frequency_penalty", "logit_bias", "allowed_token_ids", "bad_words"),
        *("stop", "stop_token_ids", "ignore_eos", "logprobs", "prompt_logprobs", "logprob_token_ids", "guide"),
        *("truncate_prompt_tokens", "add_special_tokens", "prompt_embeds", "decoder_prompt"),
        *(name for name in CHAT_OPTIONS if name != "media_options"),
    )
    stop_token_ids: frozenset[int]
    codec: Codec
    info: SpeechInfo

    @property
    @abstractmethod
    def sampling_defaults(self) -> Mapping[str, float]: ...

    @abstractmethod
    def encode(self, prompt: Prompt | None, options: Options, config: ServerConfig) -> Encoded:
        """As a `Prompter`. The result has an `utterance`."""

    @abstractmethod
    def fill(self, inputs: Tensor, batch: PagedBatch, spans: Sequence[tuple[Any, SequenceSpan]]) -> PagedBatch:
        """Write the input rows that no token gives, for each utterance's span."""

    @abstractmethod
    def next_frames(self, step: FrameStep) -> np.ndarray: ...

    def complete(self, model: Model) -> Model:
        if not model.has_head:
            raise UnsupportedError("its checkpoint lacks the head that predicts its frames")
        refusals = dict.fromkeys(("prompt_embeds", "gradient_of"), "this model speaks")
        return model._replace(prompter=self, speaker=self, refusals={**model.refusals, **refusals})

    def upload(self, values: np.ndarray | Sequence[object]) -> Tensor:
        return upload(values, self.live.kernels.device)

    def set_apart(self, name: str) -> Any:
        """Hide one of the module's parts from the code that serves the rest as a language model."""
        part = vars(self.module)[name] = self.module._modules.pop(name)
        return resolve_weights(part)

    def own_weights(self) -> LiveWeights:
        """For a part that was set apart, which no adapter or update reaches."""
        return LiveWeights(self.live.kernels, self.live.rounding)

    def pose_as_language_model(
        self, body: nn.Module, table: nn.Module, head: str, inputs: Callable[[Tensor], dict[str, Tensor]]
    ) -> None:
        """`head` names a linear layer of the module, and `inputs` gives the body's arguments for some token ids."""
        module, own_name = self.module, str(cache_name(body))

        def forward(input_ids: Tensor, position_ids: Any = None, cache: Any = None, use_cache: Any = None) -> Any:
            output = body(**inputs(input_ids), position_ids=position_ids, use_cache=use_cache, **{own_name: cache})
            logits = getattr(module, head)(output.last_hidden_state)
            return CausalLMOutputWithPast(logits=logits, **{own_name: getattr(output, own_name)})

        module.forward = forward
        module.get_input_embeddings, module.get_output_embeddings = lambda: table, lambda: getattr(module, head)


def rows_within(spans: Sequence[tuple[int, Any, SequenceSpan]]) -> tuple[list[int], list[Any]]:
    """Of some items that lie at the positions from a first one on: those in each span, and their rows of the batch."""
    rows, found = list[int](), list[Any]()
    for first, items, span in spans:
        start, stop = max(first, span.first_position), min(first + len(items), span.end_position)
        if start < stop:
            rows += range(span.offset + start - span.first_position, span.offset + stop - span.first_position)
            found.extend(items[start - first : stop - first])
    return rows, found
