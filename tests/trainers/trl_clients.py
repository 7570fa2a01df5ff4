"""Runs in a process that can import vLLM, and writes what its clients saw for `test_trl.py`."""

import json
from pathlib import Path

import requests
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.generation.vllm_client import VLLMClient
from vllm import SamplingParams
from vllm.entrypoints.scale_out.token_in_token_out import protocol
from vllm.sampling_params import StructuredOutputsParams


def report(url, sequence, logs):
    client, controls = VLLMClient(base_url=url), AsyncVLLMClient(url)
    seen = {
        "logs": logs,
        "teacher": client.get_sequence_logprobs([sequence], [3], top_logprobs=5),
        "masked": client.generate([sequence], n=2, temperature=0.8, top_k=4, max_tokens=5, return_sampling_mask=True),
        "chat": client.chat([[{"role": "user", "content": "Hello"}]], max_tokens=3),
        "settings": [client.get_world_size(), controls.get_dtype(), controls.get_max_model_len()],
        "vllm": _in_vllms_own_words(url, sequence),
        "paused": [],
    }
    for call in controls.pause, controls.resume:
        call()
        seen["paused"].append(requests.get(f"{url}/is_paused").json()["is_paused"])
    client.reset_prefix_cache()
    client.reset_encoder_cache()
    Path("seen.json").write_text(json.dumps(seen))


def _in_vllms_own_words(url, sequence):
    def post(stream):
        sampling = SamplingParams(
            seed=1,
            top_k=5,
            max_tokens=4,
            min_tokens=2,
            logprobs=2,
            prompt_logprobs=1,
            stop=["z"],
            bad_words=["the"],
            structured_outputs=StructuredOutputsParams(regex="[a-y ]+"),
        )
        request = protocol.GenerateRequest(token_ids=sequence, sampling_params=sampling, stream=stream)
        reply = requests.post(f"{url}/inference/v1/generate", json=request.model_dump(mode="json"))
        assert reply.ok, reply.text
        return reply.text

    (whole,) = protocol.GenerateTokensResponse.model_validate_json(post(False)).choices
    assert [each.token_id for each in whole.logprobs.content] == whole.token_ids
    events = [line.removeprefix("data: ") for line in post(True).split("\n\n")[:-2]]
    choices = [protocol.GenerateTokensStreamResponse.model_validate_json(each).choices[0] for each in events]
    return {"whole": whole.token_ids, "streamed": [token_id for each in choices for token_id in each.token_ids]}
