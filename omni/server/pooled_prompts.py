"""The prompts of models that embed or classify: how a pair is cut, and which rows count."""

import msgspec

from omni.media.prompter import Encoded
from omni.program.sites import LOGITS
from omni.tokenizer import Pair
from omni.transport.info import Info
from scheduling.capture import Capture


def fitted(pair: Pair, keep: int | None) -> Encoded:
    """At most `keep` tokens. The longer text loses its end first, as transformers' tokenizers do it."""
    places = [[at for at, own in enumerate(pair.text_indices) if own == index] for index in (0, 1)]
    shorter, longer = sorted(places, key=len)
    room = len(shorter) + len(longer) - max(0, len(pair.token_ids) - (keep or len(pair.token_ids)))
    if room < 0:
        raise ValueError(f"truncate_prompt_tokens is {keep}, which leaves no room for a pair's own special tokens")
    num_shorter = min(len(shorter), room // 2)
    dropped = {*shorter[num_shorter:], *longer[room - num_shorter :]}
    kept = [at for at in range(len(pair.token_ids)) if at not in dropped]
    second_text = next((position for position, at in enumerate(kept) if pair.type_ids[at]), None)
    return Encoded([pair.token_ids[at] for at in kept], second_text=second_text)


def as_the_model_pools(capture: Capture, prompt: Encoded, info: Info) -> Capture:
    """A mean may leave out the model's instruction, and a classifier passes over padding at the end."""
    token_ids, head = prompt.token_ids, info.pooled_head
    if prompt.first_pooled and capture.pool and capture.positions == "prompt":
        return msgspec.structs.replace(capture, positions=list(range(prompt.first_pooled, len(token_ids))))
    is_padded = head is not None and token_ids[-1] == head.pad_token_id
    if head and is_padded and capture.positions == "last_prompt" and LOGITS in capture.layer_names(info.num_layers):
        last = max((at for at, token_id in enumerate(token_ids) if token_id != head.pad_token_id), default=0)
        return msgspec.structs.replace(capture, positions=[last])
    return capture
