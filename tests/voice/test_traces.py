"""Traces, as MLflow's OTLP receiver gets and shows them."""

import base64
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import pytest

from omni import LaunchError
from omni.transport.telemetry import Traces
from tests.media.files import audio_file
from tests.media.speech import RATE, said
from tests.servers import ROOT, launch, wait_until

pytestmark = pytest.mark.slow

MLFLOW = Path(sys.prefix) / "mlflow/bin/mlflow"  # `make test-slow` installs it
PARENT = "cd" * 8
TRACED_CLIENT = """
import sys
from opentelemetry.sdk.trace import TracerProvider
import omni

with omni.Client(sys.argv[1]) as client, TracerProvider().get_tracer("mine").start_as_current_span("job") as span:
    client.generate("Hi", max_tokens=2, modalities=["text"])
print(f"{span.context.trace_id:032x} {span.context.span_id:016x}")
"""


@pytest.fixture(scope="module")
def receiver(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
    command = [MLFLOW, "server", "--backend-store-uri", "sqlite:///traces.db", "--port", str(port), "--workers", "1"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("mlflow"), env=os.environ | quiet) as process:
        try:
            wait_until(is_up, 200)
            yield url
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def traced(receiver):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "x-mlflow-experiment-id=0")
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "200")
        with launch("--config", ROOT / "configs/voice.yaml", "--otlp-traces-endpoint", receiver) as server:
            yield server


def spans_of(receiver, trace_id, parent_id, count):
    """Each span, under the names on the way down to it from the caller's own."""
    spans = {}

    def has_all():
        query = {"trace_id": f"tr-{trace_id}", "allow_partial": "true"}
        reply = httpx.get(f"{receiver}/api/3.0/mlflow/traces/get", params=query).json()
        spans.update({span["span_id"]: span for span in reply.get("trace", {}).get("spans", ())})
        return len(spans) >= count

    def path(span):
        is_top = base64.b64decode(span["parent_span_id"]).hex() == parent_id
        return span["name"] if is_top else f"{path(spans[span['parent_span_id']])} > {span['name']}"

    wait_until(has_all, 60)
    return {path(span): span for span in spans.values()}


def with_phases(model):
    return {model, *(f"{model} > {phase}" for phase in ("queue", "prefill", "decode"))}


def test_a_spoken_chat_is_one_connected_trace_that_holds_none_of_its_words(receiver, traced):
    trace_id, sound = "ab" * 16, base64.b64encode(audio_file(said("What is the capital of France?"), RATE)).decode()
    headers = {"traceparent": f"00-{trace_id}-{PARENT}-01", "X-Request-Id": "mine"}
    reply = openai.OpenAI(base_url=f"{traced.url}/v1", api_key="none", default_headers=headers).chat.completions.create(
        model="any",
        messages=[
            {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": sound, "format": "wav"}}]}
        ],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "wav"},
        max_tokens=12,
    )
    gateway = "POST /v1/chat/completions"
    ears, thinker, voice = (f"{gateway} > pipeline > stage {name}" for name in ("ears", "thinker", "voice"))
    expected = {gateway, f"{gateway} > pipeline", ears, thinker, voice}
    expected |= with_phases(f"{ears} > model") | with_phases(f"{thinker} > model")
    spans = spans_of(receiver, trace_id, PARENT, len(expected))
    assert spans.keys() == expected

    def first_token(path):
        return spans[path]["events"][0]["time_unix_nano"]

    assert first_token(ears) < first_token(f"{thinker} > model") < first_token(gateway)
    attributes = {each["key"]: next(iter(each["value"].values())) for each in spans[gateway]["attributes"]}
    assert attributes["omni.request_id"] == "mine"
    assert attributes["gen_ai.usage.output_tokens"] == reply.usage.completion_tokens
    assert "France" not in str(spans)


def test_a_python_client_passes_its_current_span_on(receiver, traced):
    program = subprocess.run([sys.executable, "-c", TRACED_CLIENT, traced.address], capture_output=True, check=True)
    expected = {"pipeline", "pipeline > stage thinker", *with_phases("pipeline > stage thinker > model")}
    assert spans_of(receiver, *program.stdout.decode().split(), len(expected)).keys() == expected


def test_an_endpoint_that_is_not_http_is_refused():
    with pytest.raises(LaunchError, match="HTTP address"):
        Traces("grpc://localhost:4317")


def test_with_traces_off_no_process_imports_opentelemetry(tmp_path, monkeypatch):
    (tmp_path / "opentelemetry.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with launch("--backend", "fake") as server:
        headers = {"traceparent": f"00-{'ab' * 16}-{PARENT}-01"}
        httpx.post(
            f"{server.url}/v1/completions", json={"prompt": "Hi", "max_tokens": 2}, headers=headers
        ).raise_for_status()
    assert not (tmp_path / "imported").exists()
