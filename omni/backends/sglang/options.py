"""A request in SGLang's terms, and the options that it can't honour."""

from bisect import bisect_left
from dataclasses import replace
from hashlib import blake2b
from typing import Any, cast

from omni.backends.interface import PromptShape
from omni.backends.sglang.images import joined_tensors
from omni.backends.sglang.relay_client import Held
from omni.backends.sglang.relay_messages import LEAST_LOGIT, Limits, StartRequest, as_text
from omni.backends.sglang.work import Work
from omni.config import MB
from omni.errors import PromptTooLongError
from omni.options.sampling import GREEDY_BELOW, Sampling
from omni.program.computation import Computation
from omni.program.readout import Readout
from omni.transport.messages import Options
from scheduling.delivery.reader import Reader
from scheduling.request import RequestState, RequestTable

# SGLang lists a prompt's logprobs in Python, all at once, while every other request waits.
_LOGPROBS_A_PROMPT_TOKEN = 32
_LOGPROBS_OF_ANY_PROMPT = 2**17


def check_options(options: Options, prompt: PromptShape, limits: Limits) -> None:
    capture, (num_prompt_tokens, has_media) = options.capture, prompt
    include_last = capture is not None and capture.include_last and options.max_tokens > 0
    refusals = (
        (options.prompt_embeds is not None, "prompt_embeds", "its own loses a reply's tokens when it is retracted"),
        (capture and capture.gradient_of is not None, "gradient_of", "its kernels have no backward pass"),
        (has_media and options.prompt_logprobs is not None, "prompt_logprobs with media", "SGLang replaces its ids"),
        (options.repetition_penalty != 1, "repetition_penalty", "SGLang's leaves out the prompt's tokens"),
        (options.bad_words, "bad_words", "its ranks sample a token before they know the one before it"),
        (options.ignore_eos and options.guide, "ignore_eos with guide", "SGLang takes no step past the grammar's end"),
        (
            options.seed is not None and options.temperature > 0 and limits.device == "cpu",
            "seed",
            "its seeded sampler needs a compiled kernel that a CPU install may lack",
        ),
    )
    for applies, name, reason in refusals:
        if applies:
            raise ValueError(f"{name} is not supported on the SGLang backend, since {reason}: use --backend native")
    if num_prompt_tokens > limits.max_prompt_tokens:
        raise PromptTooLongError(
            f"the prompt has {num_prompt_tokens} tokens, but SGLang's maximum context length for a prompt is "
            f"{limits.max_prompt_tokens}: shorten it"
        )
    _check_prompt_logprobs(options, num_prompt_tokens)
    longest = min(limits.context_length, limits.kv_cache_tokens)
    if include_last and num_prompt_tokens + options.max_tokens >= longest:
        raise PromptTooLongError(
            f"include_last takes SGLang one token past the maximum context length of {longest}: lower max_tokens"
        )


def _check_prompt_logprobs(options: Options, num_prompt_tokens: int) -> None:
    if options.prompt_logprobs is None:
        return
    # SGLang has one top count for the prompt and the reply.
    width = max(options.prompt_logprobs, options.logprobs or 0) + len(options.logprob_token_ids)
    widest = max(_LOGPROBS_A_PROMPT_TOKEN, _LOGPROBS_OF_ANY_PROMPT // num_prompt_tokens)
    if width > widest:
        raise ValueError(
            f"prompt_logprobs asks SGLang for {width} logprobs at each of {num_prompt_tokens} prompt tokens, and the "
            f"limit at that length is {widest}: lower prompt_logprobs and logprobs, list fewer logprob_token_ids, "
            "or use --backend native"
        )


def check_step_memory(options: Options, readout: Readout, num_prompt_tokens: int, limits: Limits, most: int) -> None:
    """SGLang sizes a step by its tokens alone, whatever rows are kept on the way to a small result."""
    if options.capture is None:
        return
    num_read = bisect_left(options.capture.select(num_prompt_tokens), num_prompt_tokens)
    num_rows = min(num_prompt_tokens if readout.scans else num_read, limits.max_step_tokens)
    if (size := 4 * num_rows * readout.num_extra_planes * limits.hidden_size) > most:
        raise ValueError(
            f"this capture would hold {size / MB:.4g} MB in one of SGLang's steps, and the limit is --max-buffered-mb, "
            f"{most / MB:.4g}: capture fewer or narrower sites, or lower --max-num-batched-tokens"
        )


def order_for(
    request: RequestState, computation: Computation, table: RequestTable, limits: Limits
) -> tuple[StartRequest, list[Reader]]:
    """Also gives the readers whose rows the ranks will read."""
    options, vocab_size = computation.sampling, limits.vocab_size
    owed = {reader: positions for reader in request.readers if (positions := table.owed(reader))}
    reads = [(computation.readouts[reader.format.key], positions) for reader, positions in owed.items()]
    has_work = reads or computation.edits or computation.bans or options.wants_processed
    order = StartRequest(
        request.request_id,
        request.token_ids[:],
        _sampling_params(request, computation, int(table.end_position[request.slot]), limits),
        _cache_salt(request, computation),
        as_text(Work.of(computation, reads)) if has_work else None,
        needs_last_row=any(reader.include_last for reader in request.readers),
        images=joined_tensors(computation.input_rows),
        adapter=None if computation.adapter is None else str(cast(Held, computation.adapter).number),
        logprobs=min(options.logprobs or 0, vocab_size) if options.wants_logprobs and options.max_tokens else None,
        prompt_logprobs=None if options.prompt_logprobs is None else min(options.prompt_logprobs, vocab_size),
        logprob_token_ids=options.logprob_token_ids,
    )
    return order, list(owed)


def _cache_salt(request: RequestState, computation: Computation) -> str | None:
    """A request shares prefixes with those whose rows are shaped as its own are."""
    keys = [*request.extra_keys, *replace(computation, last_layer=None).cache_keys()]  # SGLang runs every block
    return (
        blake2b(repr((keys, request.weights_version)).encode()).hexdigest() if keys or request.weights_version else None
    )


def _sampling_params(
    request: RequestState, computation: Computation, end_position: int, limits: Limits
) -> dict[str, Any]:
    options = computation.sampling
    stops_alike = all(token_id in request.stop_token_ids for token_id in limits.stop_token_ids)
    is_seeded = options.seed is not None and options.temperature > 0
    is_cut_by_ranks = options.wants_processed and options.temperature >= GREEDY_BELOW
    cutoffs = Sampling(temperature=1) if is_cut_by_ranks else options
    return {
        # A token for each row from the prompt's last on. The one after an include_last row is thrown away.
        "max_new_tokens": end_position - request.num_prompt_tokens + 1 if options.max_tokens else 0,
        # The request decides every stop, so SGLang must not end it sooner. But SGLang sets aside cache for all of the
        # tokens of a request that ignores its stops, and then runs fewer at once.
        "ignore_eos": any(reader.include_last for reader in request.readers) or not stops_alike,
        "temperature": cutoffs.temperature,
        "top_k": (cutoffs.top_k or -1) if cutoffs.top_p else 1,
        "top_p": cutoffs.top_p or 1.0,
        "min_p": cutoffs.min_p,
        "presence_penalty": options.presence_penalty,
        "frequency_penalty": options.frequency_penalty,
        "logit_bias": {str(token): max(bias, LEAST_LOGIT) for token, bias in options.logit_bias.items()} or None,
        "sampling_seed": computation.seed % 2**63 if is_seeded else None,
        "ebnf": None if computation.constraint is None else computation.constraint.ebnf,
    }
