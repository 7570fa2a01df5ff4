"""The gateway's one client of its server."""

import asyncio

import msgspec

from omni.client.async_client import AsyncClient
from omni.client.base import Kind, Prompt
from omni.http.core.errors import current_request
from omni.transport.usage import Totals


class GatewayClient(AsyncClient):
    """Ties each of its requests to the HTTP request that made it."""

    reads_files = False  # the prompts are other people's

    async def totals(self) -> dict[str, Totals]:
        return msgspec.convert(await asyncio.wrap_future(self._call("gettotals")), dict[str, Totals])

    def _start(self, exchange: Kind, prompt: Prompt = "") -> Kind:
        if exchange.parts and (log := current_request.get(None)):  # it runs on the weights
            exchange.usage = log.usage
            if log.usage.caller.has_limits:  # only the first part is refused: the rest wait, or nothing large could end
                exchange.retries, log.has_begun = log.has_begun and not log.is_socket, True
        return super()._start(exchange, prompt)
