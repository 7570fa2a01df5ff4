"""What the models that read a text aloud share: their prompts, and the recordings whose voices they clone."""

import threading
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

import jinja2
import msgspec
import numpy as np
import torch
from cachetools import LRUCache, cached
from torch import Tensor
from transformers import AutoProcessor

from omni.config import ServerConfig
from omni.errors import PromptTooLongError, reraising
from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.media.audio import decode_reference
from omni.media.parts import read_media
from omni.media.prompter import Encoded
from omni.models.config import UnsupportedError
from omni.models.interface import Model
from omni.models.speech.speaker import Speaker, Utterance, rows_within
from omni.options.sampling import suggested_sampling
from omni.transport.messages import Options, Prompt

NO_FRAMES = np.empty((0, 0))

_KEPT_REFERENCES = 256  # each of at most a few hundred KB
_CHARS_A_POSITION = 32  # more than any text has, so that a longer one is refused before it is tokenized
_TOP_K = 50  # what transformers takes if a checkpoint names none


class Reference(NamedTuple):
    frames: np.ndarray  # as the model reads them
    text: str
    digest: bytes


@dataclass(eq=False)
class Reading(Utterance):
    """An utterance whose prompt may hold frames too."""

    given: np.ndarray
    given_at: int  # the position of the first


class TextSpeaker(Speaker):
    refused_options = (*Speaker.refused_options, "repetition_penalty", "media_options")
    reads_reference_text = True

    @property
    def sampling_defaults(self) -> Mapping[str, float]:
        """Greedy speech stutters and falls silent, so the checkpoint's own settings always apply."""
        suggested = {"top_k": _TOP_K} | suggested_sampling(self.settings)
        return {name: value for name, value in suggested.items() if name not in self.refused_options}

    def disguise(self, module: Any) -> None:
        super().disguise(module)
        if not self.checkpoint.has_processor:
            raise UnsupportedError("it has no processor_config.json, which says how to write its prompts")
        self.settings = self.checkpoint.read_json("generation_config.json", dict)
        self.processor: Any = AutoProcessor.from_pretrained(self.checkpoint.folder)
        self._tokenizing, self._encoding = threading.Lock(), threading.Lock()
        # With the condition, requests that bring the same recording at once wait for one of them to encode it.
        remembering = cached(LRUCache(_KEPT_REFERENCES), lambda digest, *_: digest, condition=threading.Condition())
        self._frames_for = remembering(self._encode_anew)

    def complete(self, model: Model) -> Model:
        self._max_chars = _CHARS_A_POSITION * model.decoder.max_positions
        self.info = msgspec.structs.replace(self.info, max_seconds=model.decoder.max_positions / self.codec.frame_rate)
        return super().complete(model)

    def encode(self, prompt: Prompt | None, options: Options, config: ServerConfig) -> Encoded:
        if not (isinstance(prompt, str) and prompt.strip()):
            raise ValueError("this model speaks its prompt, which must be text and not empty")
        if (length := len(prompt) + len(options.ref_text or "")) > self._max_chars:
            raise PromptTooLongError(f"the text has {length} characters, far past the maximum context length: split it")
        reference = self._reference(options, config)
        encoded = self.script(prompt, reference, options)
        if reference is None:
            return encoded
        assert isinstance(encoded.utterance, Reading)
        return encoded._replace(cache_keys=[(encoded.utterance.given_at, reference.digest)])

    def fill(self, inputs: Tensor, batch: PagedBatch, spans: Sequence[tuple[Reading, SequenceSpan]]) -> PagedBatch:
        given = rows_within([(each.given_at, each.given, span) for each, span in spans])
        spoken = rows_within([(each.start, each.frames, span) for each, span in spans])
        for (rows, frames), embed in (given, self.embed_given), (spoken, self.embed_frames):
            if rows:
                inputs.index_copy_(0, self.upload(rows), embed(self.upload(np.stack(frames))).to(inputs.dtype))
        return batch

    @abstractmethod
    def script(self, text: str, reference: Reference | None, options: Options) -> Encoded: ...

    @abstractmethod
    def frames_of(self, samples: np.ndarray) -> Tensor:
        """What the model reads of a recording. It runs on an intake thread."""

    @abstractmethod
    def embed_frames(self, frames: Tensor) -> Tensor: ...

    def embed_given(self, frames: Tensor) -> Tensor:
        return self.embed_frames(frames)

    def tokenize(self, text: str) -> list[int]:
        with self._tokenizing:
            return self.processor.tokenizer.encode(text, add_special_tokens=False)

    def chat_tokens(self, turns: Sequence[tuple[str, Sequence[str | None]]], marks: Mapping[int, int]) -> list[int]:
        """Each turn is a role, and texts among which None stands for the reference.

        `marks` has how often the template writes each token that stands for sound.
        """

        def part(text: str | None) -> dict[str, str]:
            return {"type": "audio"} if text is None else {"type": "text", "text": text}

        chat = [{"role": role, "content": list(map(part, content))} for role, content in turns]
        with reraising(jinja2.TemplateError, ValueError, "the chat template refused the text"):
            token_ids = self.tokenize(self.processor.apply_chat_template(chat, add_generation_prompt=True))
        for token_id, count in marks.items():
            if token_ids.count(token_id) != count:
                mark = self.processor.tokenizer.convert_ids_to_tokens(token_id)
                raise ValueError(f"{mark} stands for sound in this model's prompts: leave it out of the text")
        return token_ids

    def encoder_input(self, samples: np.ndarray, codec: Any, **options: Any) -> Tensor:
        """`[1, 1, samples]`, padded as the processor pads."""
        rate = self.info.sample_rate
        extracted = self.processor.feature_extractor(samples, sampling_rate=rate, return_tensors="pt", **options)
        return extracted["input_values"].to(codec.device, codec.dtype)

    def _reference(self, options: Options, config: ServerConfig) -> Reference | None:
        text = (options.ref_text or "").strip()
        if options.ref_audio is None:
            if options.ref_text is not None:
                raise ValueError("ref_text is what ref_audio says: give the recording too")
            return None
        if options.speaker is not None:
            raise ValueError("speaker and ref_audio each choose the voice: give one")
        if self.reads_reference_text and not text:
            raise ValueError("this model clones a voice from a recording and its words: give ref_text too")
        with reraising(ValueError, ValueError, "bad ref_audio"):
            ((_, file),) = read_media([{"content": [{"type": "audio", "audio": options.ref_audio}]}], config)
            digest = sha256(repr(options.cache_salt).encode() + file).digest()
            return Reference(self._frames_for(digest, file, config), text, digest)

    def _encode_anew(self, _digest: bytes, file: bytes, config: ServerConfig) -> np.ndarray:
        samples = decode_reference(file, self.info.sample_rate, config)
        with self._encoding, torch.inference_mode():
            frames = self.frames_of(samples)
        return (frames.float() if frames.is_floating_point() else frames).cpu().numpy()
