"""A wide projection is computed a few rows at a time, between the other requests' outputs."""

from types import SimpleNamespace

import numpy as np
import pytest

from omni.backends.sglang.backend import SGLangBackend
from omni.backends.sglang.relay_messages import Computed, RowGroup, StepRows, Update, Updates
from omni.config import ServerConfig
from omni.program.compile import compile_capture
from omni.transport.messages import Options
from scheduling.capture import Capture
from scheduling.delivery.outbox import Channel
from tests.servers import context_for
from tests.sglang.limits import LIMITS, add_request


def allow_four_rows_a_turn(monkeypatch, backend, capture):
    cost = compile_capture(backend.info, capture).cost
    monkeypatch.setattr("omni.backends.sglang.backend._PRODUCTS_A_TURN", 4 * cost)


@pytest.mark.parametrize(("share_bytes", "num_rows_before_the_token"), [(2**20, 4), (10 * 8 * 4, 40)])
def test_neighbours_token_passes_a_projection_unless_its_rows_fill_a_share(
    monkeypatch, share_bytes, num_rows_before_the_token
):
    rng = np.random.default_rng(0)
    rows, capture = rng.normal(size=(1, 40, 8)).astype(np.float32), Capture([1], project=rng.normal(size=(8, 16)))
    events = [
        [],
        [StepRows([Computed("wide", 0, 40, 0), Computed("plain", 0, 1, 0)], [RowGroup([("wide", 0, 40)], rows)])],
        [Updates([Update("plain", [7], ended=True)])],
    ]
    link = SimpleNamespace(take=lambda: events.pop(0) if events else [], send=lambda _: None)
    outputs = []
    context = context_for(ServerConfig(), outputs.append, 2 * share_bytes)
    backend = SGLangBackend(context, link, LIMITS, [1], None, None)
    allow_four_rows_a_turn(monkeypatch, backend, capture)
    wide, plain = (Channel(context.outbox, context.outbox.new_share()) for _ in range(2))
    add_request(backend, wide, "wide", 40, Options(max_tokens=0, capture=capture))
    add_request(backend, plain, "plain", 1, Options(max_tokens=1))
    backend.step()
    while backend.step():
        pass
    pieces = [output.chunks.rows(index) for output in outputs for index in range(len(output.readers))]
    token_at = [each is None for each in pieces].index(True)
    assert sum(each.shape[1] for each in pieces[:token_at]) == num_rows_before_the_token
    projected = np.concatenate([each for each in pieces if each is not None], axis=1)
    np.testing.assert_allclose(projected, rows @ capture.project, atol=1e-5)


def test_a_request_that_is_aborted_between_its_turns_is_forgotten(monkeypatch):
    rows, capture = np.ones((1, 40, 8), np.float32), Capture([1], project=np.ones((8, 16)))
    events = [[], [StepRows([Computed("wide", 0, 40, 0)], [RowGroup([("wide", 0, 40)], rows)])]]
    link, outputs = SimpleNamespace(take=lambda: events.pop(0) if events else [], send=lambda _: None), []
    context = context_for(ServerConfig(), outputs.append)
    backend = SGLangBackend(context, link, LIMITS, [1], None, None)
    allow_four_rows_a_turn(monkeypatch, backend, capture)
    channel = Channel(context.outbox, context.outbox.new_share())
    add_request(backend, channel, "wide", 40, Options(max_tokens=0, capture=capture))
    backend.step()
    assert backend.step()
    (request,) = backend.table.member[backend.table.serial > 0]
    backend.finish(request, "abort")
    assert not backend.step()
    assert outputs[-1].chunks.details[0]["finish_reason"] == "abort"
