"""A request in SGLang's terms, and the options that it can't honour."""

import secrets
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from omni.backends.sglang.relay_messages import Limits, StartRequest, Wanted
from omni.errors import PromptTooLongError
from omni.program.computation import Computation
from omni.program.readout import Readout
from omni.transport.messages import Options
from scheduling.request import RequestState, RequestTable

_LEAST_BIAS = -1e30  # SGLang takes no infinity
_LOGIT_EDITS = ("presence_penalty", "frequency_penalty", "logit_bias", "guide")
# SGLang lists a prompt's logprobs in Python, all at once, while every other request waits.
_LOGPROBS_A_PROMPT_TOKEN = 32
_LOGPROBS_OF_ANY_PROMPT = 2**17


def check_options(options: Options, readout: Readout, num_prompt_tokens: int, limits: Limits) -> None:
    capture = options.capture
    include_last = capture is not None and capture.include_last and options.max_tokens > 0
    edit = next((name for name in _LOGIT_EDITS if getattr(options, name)), None)
    refusals = (
        (options.steer, "steer", "the plugin only reads the residual stream"),
        (options.edited_sites, "a program that edits", "the plugin only reads the residual stream"),
        (options.prompt_embeds is not None, "prompt_embeds", "it is given token ids alone"),
        (capture is not None and capture.lens is not None, "lens", "the LM head is split over its ranks"),
        (readout.uses_head, 'the site "logits"', "the LM head is split over its ranks"),
        (options.repetition_penalty != 1, "repetition_penalty", "SGLang's leaves out the prompt's tokens"),
        (options.wants_logprobs and edit, f"logprobs with {edit}", f"SGLang takes them after applying {edit}"),
        (include_last and options.guide, "include_last with guide", "SGLang takes no step past the grammar's end"),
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


def check_layers(readout: Readout, available: Sequence[int], num_layers: int) -> None:
    def name(layer: int) -> str:
        return '"final"' if layer > num_layers else str(layer)

    for layer in (site.depth for site in readout.sites):
        if layer not in available:
            raise ValueError(
                f"layer {name(layer)} is not captured: on the SGLang backend layers are chosen at launch, and this "
                f"server has {', '.join(map(name, available)) or 'none'}; add it to --capture-layers"
            )


def order_for(request: RequestState, computation: Computation, table: RequestTable, limits: Limits) -> StartRequest:
    options, vocab_size = computation.sampling, limits.vocab_size
    assert isinstance(options, Options)
    wanted = _wanted(request, computation, table)
    # SGLang computes no row of a cached prefix, which may be all but the last prompt token.
    if wanted is not None and wanted.start < request.num_prompt_tokens - 1:
        salt: str | None = secrets.token_hex(16)
    else:
        salt = None if options.cache_salt is None else blake2b(options.cache_salt.encode()).hexdigest()
    return StartRequest(
        request.request_id,
        request.token_ids,
        _sampling_params(request, computation, int(table.end_position[request.slot]), limits),
        salt,
        wanted,
        logprobs=min(options.logprobs or 0, vocab_size) if options.wants_logprobs and options.max_tokens else None,
        prompt_logprobs=None if options.prompt_logprobs is None else min(options.prompt_logprobs, vocab_size),
        logprob_token_ids=options.logprob_token_ids,
    )


def _wanted(request: RequestState, computation: Computation, table: RequestTable) -> Wanted | None:
    """One range and one set of layers that cover every reader."""
    owed = [(reader, rows) for reader in request.readers if (rows := table.owed(reader))]
    if not owed:
        return None
    layers = sorted({site.depth for reader, _ in owed for site in computation.readouts[reader.format.key].sites})
    return Wanted(tuple(layers), min(rows[0] for _, rows in owed), max(rows[-1] for _, rows in owed) + 1)


def _sampling_params(
    request: RequestState, computation: Computation, end_position: int, limits: Limits
) -> dict[str, Any]:
    options = computation.sampling
    stops_alike = all(token_id in request.stop_token_ids for token_id in limits.stop_token_ids)
    is_seeded = options.seed is not None and options.temperature > 0
    return {
        # A token for each row from the prompt's last on. The one after an include_last row is thrown away.
        "max_new_tokens": end_position - request.num_prompt_tokens + 1 if options.max_tokens else 0,
        # The request decides every stop, so SGLang must not end it sooner. But SGLang sets aside cache for all of the
        # tokens of a request that ignores its stops, and then runs fewer at once.
        "ignore_eos": request.readers[0].include_last or not stops_alike,
        "temperature": options.temperature,
        "top_k": (options.top_k or -1) if options.top_p else 1,
        "top_p": options.top_p or 1.0,
        "min_p": options.min_p,
        "presence_penalty": options.presence_penalty,
        "frequency_penalty": options.frequency_penalty,
        "logit_bias": {str(token): max(bias, _LEAST_BIAS) for token, bias in options.logit_bias.items()} or None,
        "sampling_seed": computation.seed % 2**63 if is_seeded else None,
        "ebnf": None if computation.constraint is None else computation.constraint.ebnf,
    }
