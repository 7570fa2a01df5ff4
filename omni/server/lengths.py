"""Fits a request's prompt and reply into the model's context and the KV cache."""

from omni.errors import PromptTooLongError
from omni.transport.info import Info
from omni.transport.messages import Options


def tokens_to_keep(info: Info, options: Options) -> int | None:
    """Of the prompt, by `truncate_prompt_tokens`."""
    keep = options.truncate_prompt_tokens
    if keep is None or keep >= 1:
        return keep
    if keep != -1:
        raise ValueError(f"truncate_prompt_tokens is {keep}: it must be at least 1, or -1 for as many as fit")
    num_left = 1 if options.fit_max_tokens else options.max_tokens
    if (encoder := info.encoder) is not None:
        room = info.kv_cache_tokens - len(encoder.decoder_prompt) - num_left
        return max(1, min(encoder.max_positions, room // encoder.folds // encoder.block_size * encoder.block_size))
    return max(1, min(info.max_model_len, info.kv_cache_tokens) - num_left)


def fit(info: Info, num_prompt_tokens: int, origin: int, options: Options) -> None:
    """Lowers `max_tokens` if the request allows that. `origin` is what an encoder-decoder's source takes."""
    room, beside = max(0, info.kv_cache_tokens - origin), f"beside the encoder's {origin}, " if origin else ""
    limits = [
        (info.max_model_len, "this model's maximum context length is {} tokens (--max-model-len)"),
        (room, beside + "the KV cache allows a maximum context length of {} (--kv-cache-tokens)"),
    ]
    if num_prompt_tokens <= (short := info.short_context or 0):
        limits.append((short, "this model's long RoPE gives a prompt this short a maximum context length of {}"))
    if options.fit_max_tokens:
        options.max_tokens = min(options.max_tokens, max(1, min(limits)[0] - num_prompt_tokens))
    if options.min_tokens > options.max_tokens:
        raise ValueError(f"min_tokens is {options.min_tokens}, and max_tokens allows only {options.max_tokens}")
    total = num_prompt_tokens + options.max_tokens
    for limit, words in limits:
        if total > limit:
            raise PromptTooLongError(
                f"{num_prompt_tokens} prompt tokens and max_tokens {options.max_tokens} make {total}, but "
                f"{words.format(limit)}: shorten the prompt or lower max_tokens"
            )
