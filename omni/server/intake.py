"""Checks and tokenizes requests on threads of its own, so that a bad or a long one never reaches the step loop."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from cachetools import LRUCache, cached

from omni.backends.interface import Backend, PromptShape
from omni.chat.chat_format import ChatFormat, Expected
from omni.chat.reader import ReplyReader
from omni.config import MB, RESTRICTED_OPTIONS, ServerConfig
from omni.errors import LaunchError, RequestError, reraising
from omni.guided.pool import GrammarPool
from omni.media.prompter import Encoded
from omni.options.bans import Bans
from omni.options.tools import check_tools_size
from omni.program.binding import BoundProgram
from omni.program.compile import compile_capture, compile_steer
from omni.program.computation import Edit
from omni.program.gradient import GradientQuery, before
from omni.program.readout import Readout
from omni.program.steer import Steer
from omni.runtime.fair_pool import FairPool
from omni.server.calls import Answerable, Calls, Loading
from omni.server.detokenizer import Detokenizer
from omni.server.lengths import fit, tokens_to_keep
from omni.server.loaded import Loaded, Thing
from omni.server.pooled_prompts import as_the_model_pools
from omni.server.positions import Positions
from omni.server.prompts import PromptEncoder
from omni.transport.caller import Caller
from omni.transport.messages import (
    PIPELINE_OPTIONS,
    VOICE_OPTIONS,
    Options,
    Submit,
    Tokenize,
    Watch,
)
from scheduling.capture import Capture, Layer, check_positions
from scheduling.request import TextStream

if TYPE_CHECKING:
    from omni.guided.constraint import Compiled, Constraint

Value = TypeVar("Value")

MAX_STOP_STRINGS = 256
MAX_STOP_CHARS = 1024
MAX_STEERS = 256
_refusing = partial(reraising, ValueError, RequestError)
_DEFAULTS = Options()
_NO_READOUT = Readout()
_KEPT_READOUTS = 64  # since most requests capture as others have


@dataclass(frozen=True, slots=True)
class Accepted:
    prompt: Encoded
    options: Options
    readout: Readout
    positions: Positions
    edits: list[Edit]
    extra_keys: list[tuple[int, bytes]]  # for the caches, beside those of its `Computation`
    stop_token_ids: frozenset[int]
    text: TextStream | None
    expected: Expected
    text_reader: ReplyReader | None
    adapter: Any = None
    bans: Bans | None = None
    constraint: "Constraint | None" = None
    gradient: GradientQuery | None = None


class PendingRequest(Future[Accepted]):
    """Cancelling it stops whatever work is left."""

    is_aborted = False  # then it is still accepted, since its last chunk needs the prompt's ids, but never runs


class Intake:
    def __init__(self, config: ServerConfig, backend: Backend, things: Mapping[str, Thing] = {}) -> None:
        self.watches_want_turns = False  # whether a watch has the positions "assistant"
        self._monitors_want_turns = any(monitor.positions == "assistant" for monitor in config.monitors)
        self._denied = config.denied(generates=backend.info.generates)
        self.calls = Calls(config, backend, things)
        self.loaded = self.calls.loaded
        self._backend = backend
        self._is_closed = False
        self._max_guide_kb, self._gradient_memory_mb = config.max_guide_kb, config.gradient_memory_mb
        self._info = backend.info
        self._tokenizer = backend.tokenizer
        remembering = cached(LRUCache(_KEPT_READOUTS), key=repr, lock=threading.Lock())
        self._compile_plain = remembering(partial(compile_capture, self._info))
        self._chat_format = ChatFormat(backend.tokenizer, config.reasoning_parser, config.tool_call_parser)
        for monitor in config.monitors:
            if monitor.positions == "reasoning" and not self._chat_format.has_thoughts:
                reason = "this model's chat template shows no thoughts: set --reasoning-parser if it has them"
                raise LaunchError(f'monitor {monitor.name!r} has the positions "reasoning", and {reason}')
        self._prompts = PromptEncoder(config, backend, self._chat_format)
        self._pool = FairPool(2, "omni-intake")
        self._media_pool = FairPool(4, "omni-media")  # a fetch can take seconds, which text must not wait for
        self._grammars = GrammarPool(config, backend.tokenizer, backend.info.vocab_size)

    def accept(self, submit: Submit) -> PendingRequest:
        pending = PendingRequest()
        submit.options.priority = priority = submit.options.priority or submit.caller.priority
        self._pool_for(submit).submit(partial(self._prepare, submit, pending), submit.caller.tenant, priority)
        return pending

    def answer(self, call: Tokenize | Answerable) -> Future[Any]:
        def answer() -> Any:
            if not isinstance(call, Tokenize):
                return self.calls.answer(call)
            self._scope_caches(call.options, call.caller)
            return self._prompts.encode(call.prompt, call.options, tokens_to_keep(self._info, call.options)).token_ids

        return self._pool_for(call).submit(_refusing()(answer), call.caller.tenant)

    def accept_watch(self, watch: Watch) -> Future[Readout]:
        return self._pool.submit(partial(_refusing()(self._check_watch), watch), watch.caller.tenant)

    def close(self) -> None:
        self._is_closed = True
        for pool in (self._pool, self._media_pool):
            pool.close()
        self._grammars.close()

    def _pool_for(self, message: Any) -> FairPool:
        has_media = isinstance(message, Submit | Tokenize) and self._prompts.has_media(message.prompt)
        has_media |= isinstance(message, Submit) and message.options.ref_audio is not None
        return self._media_pool if has_media or isinstance(message, Loading) else self._pool

    def _prepare(self, submit: Submit, pending: PendingRequest) -> None:
        def constrain(compiled: "Future[Compiled]") -> None:
            with _failing(pending):
                constraint = compiled.result().start(accepted.options.stop_token_ids)
                if accepted.text_reader is not None:
                    accepted.text_reader.validate = constraint.compiled.validate
                assert accepted.text is not None  # nothing compiles without a tokenizer
                pending.set_result(replace(accepted, constraint=constraint, text=constraint.guard(accepted.text)))

        if pending.cancelled():
            return
        with _failing(pending), _refusing():
            accepted = self._accept(submit, lambda: not (pending.cancelled() or pending.is_aborted or self._is_closed))
            if (guide := accepted.options.guide) is None:
                pending.set_result(accepted)
            else:  # by a callback, so that no intake thread waits for a compile
                _when_done(self._grammars.compile(guide, accepted.expected.preamble, pending, submit.caller), constrain)

    def _accept(self, submit: Submit, is_wanted: Callable[[], bool]) -> Accepted:
        options, info = self._with_defaults(submit), self._info
        if (is_talker := bool(info.speech and info.speech.thinker_layers)) and not submit.is_live:
            raise ValueError("a talker reads its thinker's rows as live input: use a Talker stage")
        if submit.is_live and not is_talker:
            raise ValueError(
                "`open` sends live input to a pipeline's stages, and this server is one model: use `stream`"
            )
        self._check_options(options)
        loaded = self.loaded.seen_by(submit.caller)
        program, adapter = self._program(options, loaded), loaded.adapter(options.lora)
        readout = self._readout(options.capture, program, loaded)
        prompt = self._prompts.for_request(submit.prompt, options, tokens_to_keep(info, options))
        length, origin = len(prompt.token_ids), prompt.source.origin if prompt.source else 0
        fit(info, length, origin, options)
        positions = self._positions(submit, prompt)
        if options.capture is not None:
            options.capture = as_the_model_pools(options.capture, prompt, info)
            positions.check(options.capture, readout.sites)
        expected = self._chat_format.expect(submit.prompt, prompt.token_ids, options)
        if prompt.source and self._tokenizer.has_text and not expected.guide:  # a guide counts every token's text
            expected = replace(expected, begins_text=not self._tokenizer.decode(prompt.token_ids, True))
        options.guide = expected.guide
        self._backend.check(options, readout, PromptShape(length, bool(prompt.media)))
        edits, gradient = self._edits([*prompt.steers, *(options.steer or ())], program, positions, loaded), None
        if (capture := options.capture) is not None and capture.gradient_of is not None:
            captured = before(positions.select(capture.positions), positions.count)
            summed = positions.reached("the program", program.program.positions) if program else ()
            gradient = GradientQuery(info, capture, readout, program, captured, summed, edits)
            self._check_memory(gradient, positions.count)
        eos_token_ids = frozenset() if options.ignore_eos else self._tokenizer.eos_token_ids
        stop_token_ids = eos_token_ids.union(options.stop_token_ids)
        bans = Bans.of(
            options, origin + length, stop_token_ids, info.vocab_size, lambda word: self._tokenizer.encode(word, False)
        )
        extra_keys = list(prompt.cache_keys)
        if length > (info.short_context or length):
            extra_keys.append((0, b"long RoPE"))
        if options.cache_salt is not None:
            extra_keys.append((0, blake2b(options.cache_salt.encode(), person=b"salt").digest()))
        text = self._text_stream(options, expected)
        if prompt.input_rows:  # last, since it is the slowest
            prompt = prompt._replace(input_rows=self._backend.encode_media(prompt.input_rows, is_wanted))
        reply = stop_token_ids, text, expected, expected.reader()
        return Accepted(
            prompt, options, readout, positions, edits, extra_keys, *reply, adapter, bans, gradient=gradient
        )

    def _with_defaults(self, submit: Submit) -> Options:
        options, defaults = submit.options, dict(self._info.sampling_defaults)
        if self._backend.prompter is not None:  # a transcript or a speech goes on to its end
            defaults["max_tokens"] = self._info.max_model_len
        for name, value in defaults.items():
            if name not in submit.given and getattr(options, name) == getattr(_DEFAULTS, name):
                setattr(options, name, value)
                options.fit_max_tokens |= name == "max_tokens"
        self._scope_caches(options, submit.caller)
        options.logprobs_mode = options.logprobs_mode or self._info.logprobs_mode
        return options

    def _scope_caches(self, options: Options, caller: Caller) -> None:
        """Every cache of prefixes or media goes by the salt."""
        if caller.cache_scope or self.calls.reset_salt or options.cache_salt is not None:
            options.cache_salt = repr((self.calls.reset_salt, caller.cache_scope, options.cache_salt))

    def _check_memory(self, gradient: GradientQuery, num_positions: int) -> None:
        if (needed := gradient.memory(num_positions, len(gradient.positions)) / MB) > self._gradient_memory_mb:
            raise ValueError(
                f"gradients over {num_positions} positions take {needed:.4g} MB, and the limit is "
                f"{self._gradient_memory_mb:g} (--gradient-memory-mb): capture less, or use fewer tokens"
            )

    def _positions(self, submit: Submit, prompt: Encoded) -> Positions:
        options, length = submit.options, len(prompt.token_ids)
        feeds_last = options.capture is not None and options.capture.include_last
        count = length + max(0, options.max_tokens - (not feeds_last))
        own = Positions(length, count, prompt.media_positions, self._assistant_positions(submit, length))
        return own if prompt.source is None else own.after(prompt.source)

    def _assistant_positions(self, submit: Submit, length: int) -> list[int] | None:
        options = submit.options
        placed = options.capture, options.program, *(options.steer or ())
        own = [each.positions for each in placed if not isinstance(each, str | None)]
        is_needed = self._monitors_want_turns or any(each == "assistant" for each in own)
        if is_needed or self.watches_want_turns:
            with suppress(*() if is_needed else [ValueError]):  # a watch must not get a request refused
                turns = self._prompts.assistant_positions(submit.prompt, options, length)
                return [*turns, *range(length, length + options.max_tokens)]
        return None

    def _check_allowed(self, options: Options) -> None:
        for name in (*RESTRICTED_OPTIONS, "program"):
            value = getattr(options, name)
            if name in self._denied and (value if isinstance(value, list) else value is not None):
                raise ValueError(f"{name} is denied on this server: {self._denied[name]}")

    def _check_options(self, options: Options) -> None:
        self._check_allowed(options)
        options.check(self._info.vocab_size)
        if options.guide is not None:
            options.guide = options.guide.checked()
            options.guide.check_size(self._max_guide_kb)
        check_tools_size(options.tools, self._max_guide_kb)
        for name in PIPELINE_OPTIONS:
            if getattr(options, name):
                raise ValueError(f"{name} applies to pipelines, and this server runs one model")
        speech = self._info.speech
        if options.modalities not in (None, [given := "text" if speech is None else "audio"]):
            raise ValueError(f"modalities {options.modalities} needs a pipeline: this server gives only {given}")
        for name in VOICE_OPTIONS if speech is None else ():
            if getattr(options, name) is not None:
                raise ValueError(f"{name} applies to pipelines and to models that speak, and this server's doesn't")
        if speech is not None and options.speaker is not None:
            options.speaker = speech.speaker_named(options.speaker)
        wants_head = options.max_tokens or options.wants_logprobs or options.prompt_logprobs is not None
        if wants_head and not self._info.generates:
            raise ValueError(
                f"{self._info.model} has no LM head, so it predicts no tokens and gives no logprobs: "
                "embed, classify, or capture with max_tokens=0"
            )
        if len(options.steer or ()) > MAX_STEERS:
            raise ValueError(f"steer has {len(options.steer or ())} entries: the limit is {MAX_STEERS}")

    def _check_watch(self, watch: Watch) -> Readout:
        capture, options = watch.capture, Options(max_tokens=1, capture=watch.capture, program=watch.program)
        if capture is not None and capture.include_last:
            raise ValueError("include_last would make the watched request run a step more: watchers only observe")
        if capture is not None and capture.gradient_of is not None:
            raise ValueError("gradient_of would make the watched request run a backward pass: watchers only observe")
        if capture is not None:
            capture.check_order(self._info.max_model_len)  # a short prompt must not fail the watch
        self._check_allowed(options)
        program = self._program(options, loaded := self.loaded.seen_by(watch.caller))
        if options.edited_sites:
            raise ValueError(f"watchers only observe, and this program edits {options.edited_sites[0]!r}")
        readout = self._readout(capture, program, loaded)
        if readout.scans and not watch.lossless:
            raise ValueError("what runs along positions needs every row, so it needs a watch with lossless=True")
        self._backend.check(options, readout, None)
        return readout

    def _program(self, options: Options, loaded: Loaded) -> BoundProgram | None:
        """A loaded one takes the place of its name in the options."""
        if (program := loaded.program(options.program)) is not None:
            captured = options.capture.layer_names(self._info.num_layers) if options.capture else ()
            if not (program.program.edited or (options.capture and options.capture.gradient_of is not None)):
                _check_reading(program, captured, is_loaded=options.program is not program.program)
            options.program = program.program
        if options.edited_sites and (reason := self._denied.get("steer")):
            raise ValueError(f"a program that edits counts as a steer, and steer is denied on this server: {reason}")
        return program

    def _readout(self, capture: Capture | None, program: BoundProgram | None, loaded: Loaded) -> Readout:
        if capture is None:
            return _NO_READOUT
        if program or capture.project is not None or capture.features is not None:  # arrays mustn't outlive requests
            return compile_capture(self._info, capture, loaded.features(capture.features), program)
        check_positions(capture.positions)
        return self._compile_plain(msgspec.structs.replace(capture, positions=capture.part or "all"))

    def _edits(
        self, steers: Sequence[Steer], program: BoundProgram | None, positions: Positions, loaded: Loaded
    ) -> list[Edit]:
        edits = []
        for steer in steers:
            half, features = positions.of([self._info.site(steer.layer)]), loaded.features(steer.features)
            edits.append(
                compile_steer(self._info, steer, half.reached("steer", steer.positions), half.prompt_length, features)
            )
        if program is not None:
            reached = cache(lambda half: half.reached("the program", program.program.positions))
            edits += program.edits(lambda site: reached(positions.of([site])))
        return edits

    def _text_stream(self, options: Options, expected: Expected) -> TextStream | None:
        stops = options.stop_strings
        if not self._tokenizer.has_text and not stops:
            return None
        if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_CHARS for stop in stops):
            raise ValueError(f"stop may hold {MAX_STOP_STRINGS} strings of {MAX_STOP_CHARS} characters each")
        return Detokenizer(expected.decoder(), stops, options.min_tokens)


def _check_reading(program: BoundProgram, captured: Sequence[Layer], *, is_loaded: bool) -> None:
    """For a program that neither edits nor has a metric. A pipeline's stage may have one for only some requests."""
    if (is_read := not program.widths.keys().isdisjoint(captured)) and program.program.positions != "all":
        raise ValueError(
            "a program's positions are those of its edits and of a gradient's metric, and this request has neither: "
            "give them to the capture"
        )
    if not (is_read or is_loaded):
        raise ValueError(
            "the program would do nothing: it edits no site of the model, and the capture names none of its new "
            f"sites, which are {list(program.widths)[:8]}"
        )


def _when_done(future: Future[Value], callback: Callable[[Future[Value]], None]) -> None:
    """A future keeps its callbacks for as long as it lives, and a compile's lives in a cache. This one lets go."""
    pending = [callback]
    future.add_done_callback(lambda done: pending.pop()(done))


@contextmanager
def _failing(future: Future[Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(InvalidStateError):  # it was cancelled
            future.set_exception(error)
