"""The talker's continuous batching: one frame a step for every utterance whose next row has come."""

import logging
import secrets
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.errors import PromptTooLongError
from omni.kernels.interface import BLOCK_SIZE
from omni.models.tuned.rotary import grid_coordinates
from omni.program.computation import NO_TOKEN, Computation
from omni.qwen3_omni.speech_parts import SpeechParts
from omni.qwen3_omni.talker_model import TalkerModel
from omni.qwen3_omni.talker_script import Cue, Grid, Script, Voice
from omni.runner.inputs import paged_inputs
from omni.runner.sampler import SampledRows, Sampler
from omni.transport.messages import Stats
from scheduling.batch import StepResult
from scheduling.core.running import SchedulerConfig
from scheduling.core.scheduler import Scheduler
from scheduling.delivery.outbox import Outbox
from scheduling.plan import Plan
from scheduling.request import RequestState

logger = logging.getLogger(__name__)


class Utterance:
    """One reply on its way to frames."""

    def __init__(self, script: Script, voice: Voice, max_frames: int, first_row: Tensor) -> None:
        name = secrets.token_hex(16)
        self.script = script
        # Its token ids are the frames' first codes. They don't identify the rows, so a key keeps its blocks its own.
        self.request = RequestState(name, [], 0, extra_keys=[(0, name.encode())], open_ended=True)
        self.first_codes = Computation(name, [], voice.first_code_sampling)
        self.first_codes.token_ids = self.request.token_ids
        self.later_codes = Computation(name, [], voice.later_code_sampling, seed=self.first_codes.seed + 1)
        self.num_later_codes = 0
        self.rows: list[Tensor] = []  # all its input, to compute again after a preemption
        self.unfed: tuple[int, Tensor] | None = (NO_TOKEN, first_row)  # a frame that awaits its text
        self.frames_left = max_frames


class Progress(NamedTuple):
    utterance: Utterance
    frame: np.ndarray | None = None  # [code groups]
    finish_reason: str | None = None  # "stop", "length" or "error"
    error: str = ""


class TalkerEngine:
    """Give an utterance's script the thinker's rows as they come, and call `step` until it returns None."""

    def __init__(
        self, parts: SpeechParts, max_num_seqs: int, max_num_batched_tokens: int, kv_cache_tokens: int
    ) -> None:
        num_blocks = -(-kv_cache_tokens // BLOCK_SIZE)
        config = SchedulerConfig(
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            num_blocks=num_blocks,
            block_size=BLOCK_SIZE,
        )
        self.scheduler = Scheduler(config, Outbox(sys.maxsize, sys.maxsize).credit)
        self._max_rows = min(num_blocks * BLOCK_SIZE, parts.config.talker_config.text_config.max_position_embeddings)
        self._model = TalkerModel(parts, num_blocks, self._max_rows)
        self._sampler = Sampler(max_num_seqs, parts.config.talker_config.text_config.vocab_size, self._model.transfers)
        self._utterances: dict[RequestState, Utterance] = {}

    def prepare(self, token_ids: Sequence[int], grids: Sequence[Grid], voice: Voice) -> Utterance:
        """Check a thinker's prompt. Safe to call from any thread."""
        model = self._model
        script = Script(model.config, model.markers, token_ids, grids, voice.speaker)
        room = self._max_rows - script.prompt_length
        if room < 1:
            raise PromptTooLongError(
                f"the user's turns take {script.prompt_length} of the talker's positions, and it has {self._max_rows}: "
                "shorten them, ask for text only, or raise the talker's kv_cache_tokens"
            )
        return Utterance(script, voice, min(voice.max_frames, room), model.start_row)

    def add(self, utterance: Utterance) -> None:
        self._utterances[utterance.request] = utterance

    def remove(self, utterance: Utterance) -> None:
        """Harmless if it has finished."""
        if self._utterances.pop(utterance.request, None) and utterance.request.token_ids:
            self.scheduler.remove(utterance.request)

    def stats(self) -> Stats:
        """Safe to call from any thread. Frames are not counted as tokens."""
        scheduler = self.scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            parked=scheduler.num_parked,
            kv_tokens_used=scheduler.running.kv_blocks.num_held * BLOCK_SIZE,
            preemptions=scheduler.running.num_preemptions,
        )

    @torch.inference_mode()
    def step(self) -> list[Progress] | None:
        """None if nothing can be done until more rows come."""
        progress = [Progress(each, finish_reason="stop") for each in self._utterances.values() if each.script.is_blank]
        self._retire(progress)
        step = None
        try:
            self._feed()
            if (step := self.scheduler.next_step()) is None:
                return progress or None
            progress += self._run(step.plan, [self._utterances[request] for request in step.requests])
            self.scheduler.complete(step, StepResult())
        except Exception as error:
            logger.exception("a step of the talker failed")
            victims = list(step.requests if step else self._utterances)
            if step:
                self.scheduler.complete(step, None)
            progress += [Progress(self._utterances[each], None, "error", repr(error)) for each in victims]
        self._retire(progress)
        return progress

    def _retire(self, progress: Sequence[Progress]) -> None:
        for each in progress:
            if each.finish_reason:
                self.remove(each.utterance)

    def _feed(self) -> None:
        """Turn the thinker's new rows into input: prompts at once, and replies a row for each frame."""
        speaking, cues, frames = [], [], []
        for utterance in self._utterances.values():
            if prompt := utterance.script.take_prompt():
                self._extend(utterance, [NO_TOKEN] * len(prompt), self._model.embed(prompt).unbind())
            if utterance.unfed is not None and (text := utterance.script.take_text()) is not None:
                (first_code, frame), utterance.unfed = utterance.unfed, None
                speaking.append((utterance, first_code))
                cues.append(Cue(text))
                frames.append(frame)
        if speaking:
            rows = self._model.embed(cues) + torch.stack(frames)
            for (utterance, first_code), row in zip(speaking, rows, strict=True):
                self._extend(utterance, [first_code], [row])

    def _extend(self, utterance: Utterance, token_ids: list[int], rows: Sequence[Tensor]) -> None:
        if not utterance.rows:
            self.scheduler.add(utterance.request)
        utterance.rows += rows
        self.scheduler.extend(utterance.request, token_ids)

    def _run(self, plan: Plan, utterances: Sequence[Utterance]) -> list[Progress]:
        rows: list[Tensor] = []
        ranges, speakers, last_rows = [], [], []
        for index, utterance in enumerate(utterances):
            first, end, _ = plan.batch.bounds(index)
            rows += utterance.rows[first:end]
            ranges.append((utterance.script.grids, first, end))
            if end == len(utterance.rows) > utterance.script.prompt_length:
                speakers.append(utterance)
                last_rows.append(len(rows) - 1)
        device = self._model.transfers
        _, batch = paged_inputs(device, plan.token_ids, plan.positions, plan.batch.num_rows, plan.block_tables)
        coordinates = None
        if any(grids for grids, _, _ in ranges):
            coordinates = np.concatenate([grid_coordinates(*each) for each in ranges], axis=1)
        states = self._model.forward(torch.stack(rows), coordinates, batch)
        return self._speak(speakers, states[device.indices(last_rows)]) if speakers else []

    def _speak(self, utterances: Sequence[Utterance], states: Tensor) -> list[Progress]:
        table, slots = self.scheduler.table, np.array([each.request.slot for each in utterances])

        def sample(logits: Tensor, computations: list[Computation], lengths: np.ndarray) -> Tensor:
            rows = SampledRows.of(computations, lengths, table.serial[slots], table.running_index[slots])
            return self._sampler.sample(logits, rows, {})

        def pick_later_codes(logits: Tensor) -> Tensor:
            for utterance in utterances:
                utterance.num_later_codes += 1  # which decides the noise
            lengths = np.array([each.num_later_codes for each in utterances])
            return sample(logits, [each.later_codes for each in utterances], lengths)

        logits = self._model.first_code_logits(states)
        first_codes = sample(logits, [each.first_codes for each in utterances], table.num_known_tokens[slots])
        # Those that just ended go along, so that the host needn't wait for the first codes.
        frames, embeddings = self._model.complete_frames(states, first_codes, pick_later_codes)
        progress = []
        for utterance, frame, embedding in zip(utterances, frames.cpu().numpy(), embeddings, strict=True):
            if frame[0] == self._model.end_code:
                progress.append(Progress(utterance, finish_reason="stop"))
            else:
                utterance.unfed = int(frame[0]), embedding
                utterance.frames_left -= 1
                progress.append(Progress(utterance, frame, None if utterance.frames_left else "length"))
        return progress
