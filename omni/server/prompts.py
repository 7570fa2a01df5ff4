"""Text, token ids or chat messages, to the token ids that the model reads."""

from contextlib import suppress
from functools import partial
from hashlib import blake2b
from typing import Any, TypeGuard

import msgspec
import numpy as np

from omni.backends.interface import Backend
from omni.chat.chat_format import ChatFormat
from omni.config import ServerConfig
from omni.errors import PromptTooLongError
from omni.media.expansion import Expander
from omni.media.parts import kind_of, media_parts
from omni.media.processor import ReadsMedia, wants_special_tokens
from omni.media.prompter import Encoded
from omni.options.sampling import check_token_ids
from omni.program.computation import NO_TOKEN, InputRows
from omni.server.pooled_prompts import fitted
from omni.tokenizer.assistant_tokens import AssistantTurns
from omni.tokenizer.chat_limits import ChatLimits
from omni.transport.messages import CHAT_OPTIONS, Options, Prompt

MAX_ASSISTANT_TURNS = 256  # to find: each takes the whole chat through the tokenizer again
_ROWS_PER_PIECE = 16
_DEFAULTS = Options()
# Arguments of transformers' own, which a template never sees. One of them would run a request's text as a template.
_RESERVED_TEMPLATE_KEYS = {
    *("self", "conversation", "messages", "chat_template"),
    *("tokenize", "add_generation_prompt", "return_assistant_tokens_mask"),
}


class PromptEncoder:
    def __init__(self, config: ServerConfig, backend: Backend, chat_format: ChatFormat) -> None:
        self._tokenizer = backend.tokenizer
        self._info = backend.info
        self._prompter, self._config = backend.prompter, config
        self._limits = ChatLimits.for_model(self._info.max_model_len, config.max_prompt_chars)
        self._chat_format = chat_format
        self._turns = AssistantTurns(lambda chat: self._encode_chat(chat, Options()).token_ids)
        self._media = None
        self._bos_token = None
        if isinstance(self._tokenizer, ReadsMedia):
            self._media = Expander(self._tokenizer.media_processor, self._info.max_model_len, config)
            self._bos_token = self._tokenizer.bos_token

    def has_media(self, prompt: Prompt | None) -> bool:
        """Quick however large the prompt is: a chat past the limits is refused before its media is read."""
        if not (self._info.media and _is_chat(prompt)):
            return False
        with suppress(PromptTooLongError):
            self._limits.check(prompt)
            return bool(media_parts(prompt))
        return False

    def for_request(self, prompt: Prompt | None, options: Options, keep: int | None) -> Encoded:
        if self._prompter is not None:
            for name in *self._prompter.refused_options, "text_pair", "prompt_name":
                if (value := getattr(options, name)) is not None and _differs(value, getattr(_DEFAULTS, name)):
                    raise ValueError(f"{name} doesn't apply: {self._info.model} {self._prompter.job}")
            return self._prompter.encode(prompt, options, self._config)
        whole = self.encode(prompt, options, keep)
        if not whole.token_ids or not (prompt or whole.input_rows or options.text_pair):
            raise ValueError("the prompt is empty: it needs at least one token")
        return self._in_halves(whole, options)

    def encode(self, prompt: Prompt | None, options: Options, keep: int | None) -> Encoded:
        """At most `keep` tokens: the last ones, or if an encoder reads them, the first ones and any end marker."""
        kinds = set() if isinstance(prompt, str | None) else set(map(type, prompt))
        if len(kinds) > 1:
            raise ValueError("the prompt mixes token ids and chat messages")
        if kinds != {dict}:
            for name in CHAT_OPTIONS:
                if getattr(options, name) != getattr(_DEFAULTS, name):
                    raise ValueError(f"{name} applies to chat messages, and this prompt is not a chat")
        is_named = options.prompt_name not in (None, "", self._info.prompts.default_name)  # `embed` always sends that
        if (options.text_pair is not None or is_named) and not isinstance(prompt, str):
            name = "prompt_name" if options.text_pair is None else "text_pair"
            raise ValueError(f"{name} goes with a text, and this prompt is not one")
        if options.prompt_embeds is not None:
            if prompt:
                raise ValueError("prompt_embeds stands in place of a prompt: give only one of the two")
            return self._encode_rows(options.prompt_embeds, options, keep)
        items: Any = prompt or []
        if kinds == {dict}:
            whole = self._encode_chat(items, options)
        elif isinstance(prompt, str):
            whole = self._encode_texts(prompt, options, keep)
        elif options.add_special_tokens:
            raise ValueError("add_special_tokens applies to text: token ids are used as given")
        else:
            whole = Encoded(items)
        token_ids = whole.token_ids
        check_token_ids("the prompt", token_ids, self._info.vocab_size)
        if keep is None or len(token_ids) <= keep:
            return whole
        if self._info.encoder or not self._info.generates:
            has_marker = self._ends_with_marker(token_ids)
            return Encoded(
                token_ids[: keep - has_marker] + token_ids[-1:] * has_marker,
                first_pooled=min(whole.first_pooled, keep - 1),
            )
        return _without_first(whole, len(token_ids) - keep)

    def _in_halves(self, prompt: Encoded, options: Options) -> Encoded:
        """What an encoder-decoder's encoder reads, and what its decoder begins with. Any other model reads it all."""
        given, encoder = options.decoder_prompt, self._info.encoder
        if encoder is None:
            if given is not None:
                raise ValueError(f"decoder_prompt applies to encoder-decoders, and {self._info.model} is not one")
            return prompt
        if len(prompt.token_ids) > (limit := encoder.max_positions):
            raise PromptTooLongError(
                f"the prompt has {len(prompt.token_ids)} tokens, but this model's maximum context length is {limit} "
                "tokens for each half (--max-model-len): shorten it"
            )
        token_ids = self._encode_text(given, add_special_tokens=False) if isinstance(given, str) else given
        check_token_ids("decoder_prompt", token_ids or [], self._info.vocab_size)
        if token_ids is None:
            token_ids = encoder.decoder_prompt
        elif token_ids[:1] != encoder.decoder_prompt[:1]:
            token_ids = encoder.decoder_prompt[:1] + token_ids
        return Encoded(token_ids, source=encoder.source(prompt.token_ids))

    def assistant_positions(self, prompt: Any, options: Options, length: int) -> list[int]:
        """Those of a chat's turns, once `encode` has cut it to its last `length` tokens."""
        turns = sum(each.get("role") == "assistant" for each in prompt) if _is_chat(prompt) else 0
        if turns > MAX_ASSISTANT_TURNS:
            raise ValueError(
                f'positions "assistant" finds up to {MAX_ASSISTANT_TURNS} turns, and this chat has {turns}'
            )
        if not turns or self._info.encoder:  # a decoder has only the reply
            return []

        def tokenize(chat: list[dict[str, Any]]) -> list[int]:
            return self._encode_chat(chat, options).token_ids

        return np.flatnonzero(self._turns.mask(prompt, tokenize(prompt), tokenize)[-length:]).tolist()

    def _encode_chat(self, messages: list[dict[str, Any]], options: Options) -> Encoded:
        self._limits.check(messages, options.chat_template_kwargs, msgspec.to_builtins(options.tools))
        text = self._render(messages, options)
        add_special_tokens = options.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = self._media is not None and wants_special_tokens(text, self._bos_token)
        encode = partial(self._encode_text, add_special_tokens=add_special_tokens)
        if self._media is not None:
            return self._media.expand(text, messages, options.media_options, options.cache_salt, encode)
        if options.media_options:
            raise ValueError(f"media_options doesn't apply: {self._reads_only()}")
        return Encoded(encode(text))

    def _encode_rows(self, rows: np.ndarray, options: Options, keep: int | None) -> Encoded:
        if rows.ndim != 2 or rows.shape[1] != self._info.hidden_size:
            raise ValueError(f"prompt_embeds has shape {list(rows.shape)}: it must be [n, {self._info.hidden_size}]")
        if options.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs needs tokens, and prompt_embeds has none")
        rows = rows[-(keep or len(rows)) :].astype(np.float32)
        if not np.isfinite(rows).all():
            raise ValueError("prompt_embeds holds NaN or infinity")
        # In pieces, so that prompts which begin alike share cached blocks.
        input_rows = []
        for start in range(0, len(rows), _ROWS_PER_PIECE):
            piece = rows[start : start + _ROWS_PER_PIECE]
            digest = blake2b(piece.tobytes()).digest()
            input_rows.append(InputRows(range(start, start + len(piece)), digest, piece[None]))
        return Encoded([NO_TOKEN] * len(rows), input_rows)

    def _encode_texts(self, text: str, options: Options, keep: int | None) -> Encoded:
        """After the model's own instruction, and before its pair."""
        instruction, adds = self._info.prompts.named(options.prompt_name), options.add_special_tokens is not False
        if options.text_pair is not None:
            self._check_length(len(text) + len(options.text_pair))
            return fitted(self._tokenizer.encode_pair(instruction + text, options.text_pair, adds), keep)
        whole = Encoded(self._encode_text(instruction + text, adds))
        if not instruction or self._info.prompts.are_pooled:
            return whole
        alone = self._encode_text(instruction, adds)
        return whole._replace(first_pooled=min(len(alone) - self._ends_with_marker(alone), len(whole.token_ids) - 1))

    def _ends_with_marker(self, token_ids: list[int]) -> bool:
        return not (self._tokenizer.has_text and self._tokenizer.decode(token_ids[-1:], True))

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        self._check_length(len(text))
        return self._tokenizer.encode(text, add_special_tokens)

    def _check_length(self, num_chars: int) -> None:
        if num_chars > self._limits.max_chars:
            raise PromptTooLongError(
                f"the prompt has {num_chars} characters, far past the maximum context length: "
                f"at most {self._limits.max_chars} are tokenized (--max-prompt-chars)"
            )

    def _render(self, messages: list[dict[str, Any]], options: Options) -> str:
        if reserved := _RESERVED_TEMPLATE_KEYS & options.chat_template_kwargs.keys():
            raise ValueError(f"chat_template_kwargs can't set {min(reserved)!r}")
        messages = [self._for_template(index, message) for index, message in enumerate(messages)]
        template_options = dict(options.chat_template_kwargs)
        if options.continue_final_message:
            if options.add_generation_prompt:
                raise ValueError("continue_final_message and add_generation_prompt exclude each other: set only one")
            template_options["continue_final_message"] = True
        add_generation_prompt = options.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = messages[-1]["role"] != "assistant" and not options.continue_final_message
        template_options["add_generation_prompt"] = add_generation_prompt
        return self._chat_format.render(messages, options, template_options)

    def _for_template(self, index: int, message: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(message.get("role"), str):
            raise ValueError(f'message {index} needs a "role", such as "user"')
        content = message.get("content")
        if isinstance(content, list):
            parts = [self._template_part(index, part) for part in content]
            # Most templates of text models take only a string.
            # Some others print a list of the system's or a tool's parts as Python would.
            is_text = all("text" in part for part in parts) and message["role"] in ("system", "tool")
            content = parts if self._media and parts and not is_text else "\n".join(part["text"] for part in parts)
        elif content is None and message["role"] == "assistant":
            content = ""
        elif not isinstance(content, str):
            raise ValueError(f'message {index} needs a "content": a string or a list of parts')
        if isinstance(content, str) and self._media and not self._media.processor.takes_strings:
            content = [{"type": "text", "text": content}]
        # Templates take the key for a call, even if it holds none.
        kept = {name: value for name, value in message.items() if name != "tool_calls" or value}
        return kept | {"content": content}

    def _template_part(self, index: int, part: Any) -> dict[str, str]:
        if kind := kind_of(part):
            if self._media and (placeholder := self._media.processor.placeholders.get(kind)):
                return dict(placeholder.part)
            why = self._media and self._media.processor.refusals.get(kind)
            raise ValueError(
                f"message {index} has {kind} input (a part of type {part['type']!r}), but {self._reads_only()}"
                + (f": {why}" if why else "")
            )
        part_type = part.get("type") if isinstance(part, dict) else type(part).__name__
        if part_type != "text" or not isinstance(part.get("text"), str):
            raise ValueError(
                f"message {index} has a part of type {part_type!r}: "
                'only {"type": "text", "text": ...}, images, audio and video are read'
            )
        return {"type": "text", "text": part["text"]}

    def _reads_only(self) -> str:
        kinds = " and ".join(["text", *self._info.media])
        return f"{self._info.model} on the {self._info.backend} backend reads only {kinds}"


def _differs(value: object, default: object) -> bool:
    return default is None or value != default  # an array can't be compared with None


def _is_chat(prompt: Prompt | None) -> TypeGuard[list[Any]]:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def _without_first(prompt: Encoded, count: int) -> Encoded:
    if prompt.input_rows and (first := prompt.input_rows[0].positions[0]) < count:
        raise ValueError(
            f"truncate_prompt_tokens would drop {count} tokens, and the media begins at {first}: "
            "keep more, or send less media"
        )

    def moved(each: Any, **others: Any) -> Any:
        return msgspec.structs.replace(each, positions=[at - count for at in each.positions], **others)

    input_rows = [
        moved(each, bidirectional=[range(run.start - count, run.stop - count) for run in each.bidirectional])
        for each in prompt.input_rows
    ]
    return Encoded(prompt.token_ids[count:], input_rows, list(map(moved, prompt.media)))
