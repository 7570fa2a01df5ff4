"""Which stages a request passes through, who reads whom once the rest are skipped, and what its guards forbid."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from omni.client.base import as_capture
from omni.client.chunks import Chunk
from omni.config import RESTRICTED_OPTIONS, REVEALING_OPTIONS
from omni.errors import RequestError
from omni.pipeline.config import StageConfig, hint, import_stage
from omni.pipeline.stage import Request, RequestOptions, only_layers
from omni.program.program import Program
from omni.transport.messages import Prompt
from scheduling.capture import Layer

_NEED_A_MODEL = ("capture", "steer", "program", "guide", "tools", "logprobs", "prompt_logprobs", "prompt_embeds")
_MAX_NAMES = 1024


class Place(NamedTuple):
    sources: list[str]
    readers: list[str]
    skipped: list[str]


class Graph:
    def __init__(self, stages: Sequence[StageConfig]) -> None:
        """Each stage comes after those that it reads."""
        self._parents = {stage.name: stage.after for stage in stages}
        self._types = {stage.name: import_stage(stage.type) for stage in stages}
        self.roles = {name: kind.role for name, kind in self._types.items()}
        self.guards = _Guards(stages)
        self.below: dict[str, set[str]] = {stage.name: set() for stage in stages}
        for stage in reversed(stages):
            for parent in stage.after:
                self.below[parent] |= {stage.name, *self.below[stage.name]}
        # All the stages above, but for those that only make a model's prompt: their chunks go no further.
        self._guarded: dict[str, set[str]] = {stage.name: set() for stage in stages}
        models = {name for name, role in self.roles.items() if role == "generate"}
        for stage in stages:
            for parent in stage.after:
                above = self._guarded[parent]
                self._guarded[stage.name] |= {parent, *(above & models if parent in models else above)}

    def is_guarded(self, stage: str) -> bool:
        """Whether a required stage checks what this one yields."""
        return any(kind.required and stage in self._guarded[name] for name, kind in self._types.items())

    def places(
        self, request_id: str, prompt: Prompt | None, options: RequestOptions, *, is_live: bool = False
    ) -> dict[str, Place]:
        self._check_names(options)
        self.guards.check(options)
        chosen = self._types if options.stages is None else options.stages
        active: list[str] = []
        for name, kind in self._types.items():
            is_called = name in chosen or (kind.required and not self._guarded[name].isdisjoint(active))
            if is_called and kind.wants(Request(request_id, prompt, options, name, is_live=is_live)):
                active.append(name)
            elif options.stage_options.get(name):
                bare = Request(request_id, prompt, RequestOptions(options, stage_options={}), name, is_live=is_live)
                if not (is_called and kind.wants(bare)):  # else skipping it is what they asked for
                    raise RequestError(f"stage_options has options for {name!r}, which this request skips: drop them")
        self._check_choice(active, options)
        sources: dict[str, list[str]] = {}
        for name, parents in self._parents.items():
            nearest = {each for parent in parents for each in ([parent] if parent in active else sources[parent])}
            # Skipping one of two branches must not open a second way from their common source.
            sources[name] = sorted(each for each in nearest if each in parents or not self.below[each] & nearest)
            if name in active and not (sources[name] or self._types[name].reads_text):
                raise RequestError(f"stage {name!r} can't run alone: it reads {' and '.join(parents)}, not a prompt")
        return {
            name: Place(
                sources[name],
                [each for each in active if name in sources[each]],
                sorted(self.below[name].difference(active)),
            )
            for name in active
        }

    def models_that_reply(self, places: Mapping[str, Place]) -> set[str]:
        """Those whose chunks can reach the client. One that another model reads only makes that model's prompt."""
        upstream: dict[str, set[str]] = {}
        for name, place in places.items():
            from_sources = {model for source in place.sources for model in upstream[source]}
            upstream[name] = {name} if self.roles[name] == "generate" else from_sources
        return {model for name, place in places.items() if not place.readers for model in upstream[name]}

    def _check_names(self, options: RequestOptions) -> None:
        for option, known in (("stages", self.roles), ("stage_options", self.roles), ("modalities", ("text", "audio"))):
            if len(names := options.get(option, ())) > _MAX_NAMES:
                raise RequestError(f"{option} has {len(names)} names, and the limit is {_MAX_NAMES}: list each once")
            for name in names:
                if name not in known:
                    raise RequestError(f"{option} has the unknown name {reprlib.repr(name)}: {hint(name, known)}")

    def _check_choice(self, active: Collection[str], options: RequestOptions) -> None:
        if not active:
            names = ", ".join(options.stages or self.roles)
            raise RequestError(f"none of the stages takes this request ({names}): check its prompt and `stages`")
        if not any(self.roles[name] == "generate" for name in active):
            for option in _NEED_A_MODEL:
                if option in options:
                    raise RequestError(f"{option} needs a Generate stage, and none runs for this request: leave it out")
        voices = [name for name in active if self.roles[name] == "speak"]
        if options.tools and options.tool_choice != "none":
            for name in (name for name in voices if not self._types[name].reads_text):
                raise RequestError(f"stage {name!r} would speak the calls too: leave out tools or audio")
        if not voices:
            if "audio" in options.get("modalities", ()):
                raise RequestError('modalities has "audio", and no stage speaks: add one, such as omni.pipeline.Speak')
            if options.speaker is not None:
                raise RequestError(f"speaker is {reprlib.repr(options.speaker)}, and no stage speaks for this request")
            if options.ref_audio is not None or options.ref_text is not None:
                raise RequestError("ref_audio and ref_text choose a voice, and no stage speaks for this request")


class _Guards:
    """What a `required` stage keeps from callers: the options that could get past it, and the evidence that it reads.

    In a pipeline with no required stage, it refuses nothing and removes nothing.
    """

    def __init__(self, stages: Sequence[StageConfig]) -> None:
        self._models = [stage for stage in stages if import_stage(stage.type).role == "generate"]
        self._guards = [stage for stage in stages if import_stage(stage.type).required]

    def check(self, options: RequestOptions) -> None:
        # Even an empty value counts: it replaces the config's, which a guard may rely on.
        for name in RESTRICTED_OPTIONS:
            if any(name in each for each in self._for_models(options)):
                self._check_allowed(name)
        for program in (each["program"] for each in self._for_models(options) if "program" in each):
            only_reads = isinstance(program, Program) and not program.edited
            if not only_reads or any("program" in model.options for model in self._models):
                self._check_allowed("steer", "a program that edits, is named, or replaces the config's")
        if self._guards and self._delays_states(options):
            self._check_allowed("steer", "gradient_of, which holds the states back until the reply has ended,")

    def check_load(self, name: str) -> None:
        """To replace the adapter, the autoencoder or the program that the config names is to choose one."""
        for model in self._models:
            if model.options.get("lora") == name:
                self._check_allowed("lora")
            if model.options.get("program") == name:
                self._check_allowed("steer", "replacing the config's program")
            if (capture := as_capture(model.options.get("capture"))) and capture.features == name:
                self._check_allowed("capture")

    def _check_allowed(self, name: str, subject: str | None = None) -> None:
        for guard in self._guards:
            if name not in guard.allow:
                harm = "reveal" if name in REVEALING_OPTIONS else "change"
                raise RequestError(
                    f"{subject or name} could {harm} what the required stage {guard.name!r} checks: "
                    f"leave it out, or give that stage `allow: [{name}]` in the pipeline's config"
                )

    def only_asked(self, options: RequestOptions, chunk: Chunk) -> Chunk:
        """The chunk, less the states, gradients and logprobs that were computed for a stage alone."""
        if not self._guards:
            return chunk
        return replace(
            only_layers(chunk, lambda layer: self._is_captured(layer, options)),
            logprobs=chunk.logprobs if self._asked(options, "logprobs", "logprob_token_ids") else [],
            prompt_logprobs=chunk.prompt_logprobs if self._asked(options, "prompt_logprobs") else [],
            prompt_ranks=chunk.prompt_ranks if self._asked(options, "prompt_logprobs") else [],
        )

    def _delays_states(self, options: RequestOptions) -> bool:
        """A guard may count on the config's capture giving each token's state with the next token."""
        configured = (as_capture(model.options.get("capture")) for model in self._models)
        asked = map(as_capture, self._asked(options, "capture"))
        come_at_once = any(own is not None and own.gradient_of is None for own in configured)
        return come_at_once and any(each is not None and each.gradient_of is not None for each in asked)

    def _is_captured(self, layer: Layer, options: RequestOptions) -> bool:
        return any(
            isinstance(layer, int) and layer >= 0 if capture.layers == "all" else layer in capture.layer_names()
            for capture in map(as_capture, self._asked(options, "capture"))
            if capture is not None
        )

    def _asked(self, options: RequestOptions, *names: str) -> list[Any]:
        return [each[name] for each in self._for_models(options) for name in names if each.get(name) is not None]

    def _for_models(self, options: RequestOptions) -> list[Mapping[str, Any]]:
        return [options, *(options.stage_options.get(model.name, {}) for model in self._models)]
