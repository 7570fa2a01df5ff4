import asyncio
import math

from omni.http.core.logprobs import LogprobWriter
from tests.http.support import encoded, strict_json


class Letters:
    async def spell(self, token_ids):
        return {token_id: bytes([token_id]) for token_id in token_ids}


def test_minus_infinity_becomes_a_number_in_every_shape():
    writer, scores = LogprobWriter(Letters()), ([97], [{97: -math.inf, 98: 0.0}])
    completion, chat, prompt = (
        strict_json(encoded(asyncio.run(work)))
        for work in (writer.for_completion(*scores, 2), writer.for_chat(*scores, 2), writer.for_prompt(*scores, [2], 2))
    )
    assert (completion["token_logprobs"], completion["top_logprobs"]) == ([-9999], [{"b": 0, "a": -9999}])
    assert (chat[0]["logprob"], chat[0]["top_logprobs"][1]["logprob"]) == (-9999, -9999)
    assert prompt[0]["97"] == {"logprob": -9999, "rank": 2, "decoded_token": "a"}


def test_a_prompt_token_outside_the_top_has_its_true_rank(fake_http):
    def entries(top_count, **fields):
        reply = fake_http.post("/v1/completions", prompt="Hello", max_tokens=1, prompt_logprobs=top_count, **fields)
        choices = [event["choices"][0] for event in reply[:-1]] if fields else reply["choices"]
        return [next(iter(entry.items())) for choice in choices for entry in choice.get("prompt_logprobs", ()) if entry]

    assert entries(0) == entries(2, stream=True) == entries(95)  # the fake model has 95 likely tokens
