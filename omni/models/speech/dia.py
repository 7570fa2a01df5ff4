"""Nari Labs' Dia: an encoder reads the text's bytes, and a decoder predicts a code of every codebook at once.

Each codebook runs behind the first by a delay of its own.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import Seq2SeqLMOutput

from omni.checkpoint import Checkpoint
from omni.errors import PromptTooLongError
from omni.media.prompter import Encoded
from omni.models.interface import Model
from omni.models.speech.speaker import FrameStep
from omni.models.speech.text_speaker import Reading, Reference, TextSpeaker
from omni.models.speech.windowed_codec import WindowedCodec
from omni.models.transformers.encoder_decoder import EncoderDecoder
from omni.models.transformers.guidance import Guided
from omni.models.transformers.hooked import cache_name, replace_forward
from omni.options.speech import SPEAKER_MARK, SpeechInfo
from omni.transport.messages import Options


@dataclass(eq=False)
class _Reading(Reading):
    config: Any  # the decoder's
    delays: np.ndarray
    owed: np.ndarray  # the first frames, in which the later codebooks are still the prompt's. Padding is a free place
    end: int | None = None  # the frame whose first code ends the speech
    is_cut: bool = False  # by `max_tokens`

    def settle(self, frame: np.ndarray, num_left: int) -> np.ndarray:
        """A frame as it was drawn, with the codes that aren't the model's to choose."""
        config, index = self.config, len(self.frames)
        if self.end is None and (frame[0] == config.eos_token_id or num_left <= self.delays.max()):
            self.end, self.is_cut = index, frame[0] != config.eos_token_id
        if self.end is not None:
            frame[self.delays == index - self.end] = config.eos_token_id
            frame[self.delays < index - self.end] = config.pad_token_id
        if index < len(self.owed):
            return np.where(self.owed[index] == config.pad_token_id, frame, self.owed[index])
        return frame

    def take(self, frame: np.ndarray) -> int:
        self.frames.append(frame)
        whole = len(self.frames) - 1 - self.delays.max()  # the frame of sound that this one completes
        if whole == self.end:
            return self.config.pad_token_id if self.is_cut else self.config.eos_token_id
        if whole >= 0:
            self.stream.frames.append(np.array(self.frames[whole:])[self.delays, np.arange(len(frame))])
        return int(frame[0]) if self.end is None else self.config.pad_token_id


class Dia(TextSpeaker):
    class_name = "DiaForConditionalGeneration"

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        super().__init__(checkpoint, config)
        self._decoder_config = own = config.decoder_config
        self.folds = max(1, own.cross_num_key_value_heads // own.num_key_value_heads)
        self._delays = np.array(config.delay_pattern)

    def disguise(self, module: Any) -> None:
        """Its decoder then reads one token a position, and its logits are all the codebooks' side by side."""
        super().disguise(module)
        encoder, decoder = module.model.encoder, module.model.decoder
        self._table = decoder.embeddings.embed
        decoder.embeddings.forward = lambda token_ids: self._table(token_ids[..., 0])
        encoder.get_input_embeddings, decoder.get_input_embeddings = lambda: encoder.embedding, lambda: self._table
        module.get_output_embeddings = lambda: module.logits_dense
        replace_forward(module, partial(self._run, str(cache_name(module))))

    def complete(self, model: Model) -> Model:
        assert isinstance(model.decoder, EncoderDecoder) and model.encoder is not None
        rate, limit = self.processor.feature_extractor.sampling_rate, self.config.encoder_config.max_position_embeddings
        self._dac = self.processor.audio_tokenizer.to(self.live.kernels.device).eval()
        self.codec = WindowedCodec(self._dac, self._dac.decoder, rate, len(self._delays))
        self.info = SpeechInfo(rate, self.codec.width, speakers=["S1", "S2"], invents_voices=True)
        self.stop_token_ids = frozenset([self._decoder_config.eos_token_id])
        self._offsets = self.upload(np.arange(len(self._delays)) * self._decoder_config.vocab_size)
        self._encoder = msgspec.structs.replace(model.encoder, max_positions=limit)
        self._scale: float = self.settings.get("guidance_scale") or 1
        self._guided = None if self._scale == 1 else Guided(model.decoder, self._encoder, self.live)
        return super().complete(model._replace(decoder=self._guided or model.decoder, encoder=self._encoder))

    def script(self, text: str, reference: Reference | None, options: Options) -> Encoded:
        config, delays = self._decoder_config, self._delays
        whole = text if reference is None else f"{reference.text} {text}"
        whole = whole if SPEAKER_MARK.match(whole.lstrip()) else f"[{options.speaker or 'S1'}] {whole}"
        if len(text_ids := self.tokenize(whole)) > (limit := self._encoder.max_positions):
            raise PromptTooLongError(f"the text has {len(text_ids)} bytes, with any ref_text, and Dia reads {limit}")
        source = self._encoder.source(text_ids)
        codes = np.empty((0, len(delays))) if reference is None else reference.frames
        delayed = np.full((1 + len(codes) + delays.max(), len(delays)), config.pad_token_id)
        for codebook, delay in enumerate(delays):
            delayed[: 1 + delay + len(codes), codebook] = [*[config.bos_token_id] * (1 + delay), *codes[:, codebook]]
        given, owed = np.split(delayed, [1 + len(codes)])
        utterance = _Reading(source.origin + len(given), self.codec.open(), given, source.origin, config, delays, owed)
        return Encoded(given[:, 0].tolist(), source=source, utterance=utterance)

    def frames_of(self, samples: np.ndarray) -> Tensor:
        return self._dac.encode(self.encoder_input(samples, self._dac)).audio_codes[0].T

    def embed_frames(self, frames: Tensor) -> Tensor:
        return self._table(frames + self._offsets).sum(dim=1)

    def next_frames(self, step: FrameStep) -> np.ndarray:
        end = self._decoder_config.eos_token_id
        logits = self._guided_logits(step).unflatten(1, (len(self._delays), -1))[..., : end + 1].contiguous()
        logits[:, 1:, end] = -torch.inf
        is_ending = (logits[:, 0].argmax(dim=1) == end).cpu().numpy()  # only if nothing is likelier
        logits[:, 0, end] = -torch.inf
        frames = step.draw.codes(logits, 0).cpu().numpy().clip(max=end - 1)
        frames[is_ending, 0] = end
        return np.stack([each.settle(*own) for each, *own in zip(step.utterances, frames, step.num_left, strict=True)])

    def _guided_logits(self, step: FrameStep) -> Tensor:
        """Guidance pushes away from what a blank text would give. With a top-k, it only chooses the candidates."""
        if self._guided is None:
            return step.logits
        logits, size = step.logits, self._decoder_config.vocab_size
        blank = self._guided.logits(self._guided.twin_states[self.upload(step.rows)])
        pushed = (logits + (logits - blank) * self._scale).unflatten(1, (-1, size))
        counts = step.draw.options["top_k"].clip(0, size)
        if not counts.any():
            return pushed.flatten(1)
        ranked = pushed.topk(int(counts.max()), dim=2).values
        least = ranked.gather(2, self.upload((counts - 1).clip(0))[:, None, None].expand(-1, pushed.shape[1], 1))
        chosen = logits.masked_fill((pushed < least).flatten(1), -torch.inf)
        return torch.where(self.upload(counts > 0)[:, None], chosen, pushed.flatten(1))

    def _run(self, cache: str, _: Any, /, input_ids: Any = None, *, decoder_input_ids: Tensor, **options: Any) -> Any:
        output = self.module.model(input_ids, decoder_input_ids=decoder_input_ids[..., None], **options)
        logits = self.module.logits_dense(output.last_hidden_state)
        return Seq2SeqLMOutput(logits=logits, **{cache: getattr(output, cache)})
