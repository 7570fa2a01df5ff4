"""A client's open streams and calls on one server: what has come, what to acknowledge, and what to send again."""

import time
from collections.abc import Callable

from omni.client.exchange import Exchange
from omni.errors import OmniError, RequestError, ServerError, UnavailableError
from omni.transport import framing
from omni.transport.messages import Abort, Ack, Delivery, Failure, InputAck, Message, Reply, Welcome, error_from
from scheduling.delivery.chunks import ends_stream


class ClientSession:
    """For its connection's thread. `on_lost` gets each exchange that this server can no longer serve."""

    def __init__(
        self,
        address: str,
        transmit: Callable[[list[bytes]], None],
        mismatch: Callable[[Exchange], str | None],
        on_lost: Callable[[Exchange, OmniError], None],
    ) -> None:
        self.exchanges: dict[str, Exchange] = {}
        self.welcome: Welcome | None = None  # on the present connection. Nothing is sent without one
        self.is_accepting = False
        self._address = address
        self._transmit = transmit
        self._mismatch = mismatch
        self._on_lost = on_lost
        self._refused: list[Exchange] = []
        self._acks: dict[str, int] = {}

    def received_counts(self) -> dict[str, int]:
        # Until a chunk comes, the server's stream of a reused id may be the earlier one, whose last ack was lost.
        certain = [each for each in self.exchanges.values() if each.has_begun or not each.named_by_caller]
        return {each.request_id: each.num_received for each in certain}

    def suspend(self) -> None:
        self.welcome, self.is_accepting = None, False

    def resume(self, welcome: Welcome) -> None:
        self.welcome, self.is_accepting, self._refused = welcome, True, []
        held = set(welcome.streams)
        for exchange in list(self.exchanges.values()):
            if exchange.request_id in held:
                self._acks[exchange.request_id] = exchange.num_acknowledged
                if exchange.aborted:
                    self.send(Abort(exchange.request_id))
                self.send_inputs(exchange, again=True)
            elif exchange.has_begun:
                self._fail(exchange, ServerError(f"{self._address} ended this stream while the connection was broken"))
            else:
                self._submit(exchange)

    def abandon(self, reason: str) -> None:
        lost, self.exchanges, self._refused = self.exchanges, {}, []
        for exchange in lost.values():
            if not exchange.complete:
                self._on_lost(exchange, UnavailableError(reason))

    def start(self, exchange: Exchange) -> None:
        if exchange.request_id in self.exchanges:
            exchange.on_error(RequestError(f"request_id {exchange.request_id!r} is already in use by this client"))
            return
        self.exchanges[exchange.request_id] = exchange
        self.flush_acks()  # the last one for an earlier stream of the same name must arrive first
        self._submit(exchange)

    def receive(self, message: Delivery | InputAck | Reply | Failure) -> None:
        if self.welcome is None:
            return  # sent before the server saw our hello; what matters comes again
        if isinstance(message, Delivery):
            self._receive_chunks(message)
        elif isinstance(message, InputAck) and (exchange := self.exchanges.get(message.request_id)):
            exchange.on_inputs_taken(message.consumed)
            self.send_inputs(exchange)
        elif isinstance(message, Reply) and message.request_id in self.exchanges:
            self.exchanges.pop(message.request_id).on_reply(
                message.value if message.array is None else message.array.copy()
            )
        elif isinstance(message, Failure) and message.request_id in self.exchanges:
            self._receive_failure(self.exchanges[message.request_id], message)

    def acknowledge(self, exchange: Exchange) -> None:
        count = exchange.num_received if exchange.acks_on_receipt else exchange.num_consumed
        if count > exchange.num_acknowledged and self.exchanges.get(exchange.request_id) is exchange:
            exchange.num_acknowledged = self._acks[exchange.request_id] = count
            if exchange.complete and count == exchange.num_received:
                del self.exchanges[exchange.request_id]

    def abort(self, exchange: Exchange, discard: bool) -> None:
        if self.exchanges.get(exchange.request_id) is exchange:
            if not exchange.complete:
                self.send(Abort(exchange.request_id))
            if discard:
                self.acknowledge(exchange)

    def send_inputs(self, exchange: Exchange, *, again: bool = False) -> None:
        if self.welcome is None or self.exchanges.get(exchange.request_id) is not exchange:
            return
        for frames in exchange.inputs_to_send(again=again):
            if error := self._too_large("a chunk of input", frames):
                exchange.on_error(error)
                exchange.abort(discard=True)
                return
            self._transmit(frames)

    def tick(self) -> None:
        for exchange in [each for each in self.exchanges.values() if each.num_received > each.num_acknowledged]:
            self.acknowledge(exchange)
        self.flush_acks()
        now = time.monotonic()
        refused, self._refused = self._refused, []
        for exchange in refused:
            (self._submit if exchange.aborted or now >= exchange.retry_at else self._refused.append)(exchange)

    def flush_acks(self) -> None:
        if self._acks:
            self.send(Ack(self._acks))
            self._acks = {}

    def send(self, message: Message) -> None:
        if self.welcome is not None:
            self._transmit(framing.encode(message))

    def _receive_chunks(self, delivery: Delivery) -> None:
        chunks = delivery.chunks
        for index, request_id in enumerate(delivery.request_ids):
            exchange = self.exchanges.get(request_id)
            if exchange is None or delivery.seqs[index] != exchange.num_received:
                continue  # a repeat; or a gap, which means that the connection broke and a resume follows
            exchange.num_received += 1
            exchange.complete, exchange.frames = index in chunks.details and ends_stream(chunks.details[index]), []
            exchange.acks_soon = delivery.ack_soon[index] or exchange.complete
            if exchange.usage is not None:
                exchange.usage.note_chunk(chunks.token_ids[index], chunks.details.get(index))
            exchange.on_chunk(chunks, index)
            if exchange.acks_soon:
                self.acknowledge(exchange)

    def _receive_failure(self, exchange: Exchange, failure: Failure) -> None:
        if failure.kind == "overloaded" and exchange.retries and not exchange.aborted:
            exchange.retry_at = time.monotonic() + (failure.retry_after_s or 0)
            self._refused.append(exchange)
        elif failure.kind == "unavailable":
            self.is_accepting = False
            self._on_lost(self.exchanges.pop(exchange.request_id), error_from(failure))
        else:
            self._fail(exchange, error_from(failure))

    def _submit(self, exchange: Exchange) -> None:
        if self.welcome is None:
            return
        if reason := self._mismatch(exchange):  # it may have come back with another model, or other weights
            error = UnavailableError(f"{self._address} {reason}")
            self._on_lost(self.exchanges.pop(exchange.request_id), error)
        elif refusal := self._too_large("the request", exchange.frames):
            self._fail(exchange, refusal)
        else:
            self._transmit(exchange.frames)
            if exchange.aborted:
                self.send(Abort(exchange.request_id))
            self.send_inputs(exchange, again=True)

    def _too_large(self, what: str, frames: list[bytes]) -> RequestError | None:
        assert self.welcome is not None
        if (size := sum(map(len, frames))) <= (limit := self.welcome.max_message_bytes):
            return None
        return RequestError(f"{what} has {size} bytes, and the server's limit is {limit} (--max-message-mb)")

    def _fail(self, exchange: Exchange, error: OmniError) -> None:
        del self.exchanges[exchange.request_id]
        if not exchange.complete:
            exchange.on_error(error)
