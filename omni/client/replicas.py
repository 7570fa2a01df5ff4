"""Chooses a server for each request: one with the right weights that has seen its prefix, unless it is much busier."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from omni.client.connection import Connection, LinkSettings
from omni.client.exchange import Exchange
from omni.errors import OmniError, ServerError
from omni.transport.info import Info

Part = str | None  # an adapter's or a program's name, or None for the model's own weights
_PREFIX_LENGTHS = [64 << doublings for doublings in range(10)]
_REMEMBERED_PREFIXES = 20_000
# A replica keeps its prefixes until it has this many times the lightest load, plus this many requests.
_LOAD_RATIO, _LOAD_SLACK = 1.25, 8
_STRAGGLER_SECONDS = 1.0


class Pins:
    """The ids that requests need: every part's on replicas, and on a lone server those that this client pushed."""

    def __init__(self, *, has_replicas: bool) -> None:
        self._has_replicas = has_replicas
        self._ids: dict[Part, str | None] = {}
        self._pushed: set[Part] = set()

    @property
    def has_met_a_server(self) -> bool:
        return bool(self._ids)

    def mismatch(self, info: Info, parts: Sequence[Part]) -> str | None:
        """Why a request for these parts can't run on that server."""
        for part in parts:
            wanted, served = self._ids.get(part), _id_of(info, part)
            if wanted not in (None, served) and (self._has_replicas or part in self._pushed):
                what = "weights" if part is None else f"adapter or program {part!r}"
                has = f"has the {what} {served}" if served else f"lacks the {what}"
                whose = "this client pushed" if part in self._pushed else "this client has been using"
                return f"it {has}, and {whose} {wanted}"
        return None

    def meet(self, info: Info) -> None:
        """Pin the parts that are new to this client. The others stay, since that server may have restarted."""
        for part in _ids_of(info):
            self._ids[part] = self._ids.get(part) or _id_of(info, part)

    def follow(self, before: Info, after: Info, others: Sequence[Info]) -> None:
        """Some client has updated a running server. `others` are the rest of the replicas."""
        for part in {*_ids_of(before), *_ids_of(after)}:
            wanted, old, new = self._ids.get(part), _id_of(before, part), _id_of(after, part)
            was_in_use = old == wanted
            no_other_has_it = all(_id_of(each, part) != wanted for each in others)
            lost_last_copy = was_in_use and no_other_has_it  # nothing else moves what this client pushed
            if old != new and (lost_last_copy if part in self._pushed else was_in_use or no_other_has_it):
                self._ids[part] = new

    def push(self, part: Part, info: Info) -> None:
        """That server has taken this client's update or adapter."""
        self._ids[part] = _id_of(info, part)
        self._pushed.add(part)

    def accept(self, infos: Sequence[Info]) -> None:
        """Take what these servers have. If they differ, the first one's counts."""
        self._ids, self._pushed = {}, set()
        for info in infos:
            self.meet(info)


def _describe_difference(infos: dict[str, Info]) -> str | None:
    """The first part that these servers, by their addresses, have in more than one form."""
    for part in (part for info in infos.values() for part in _ids_of(info)):
        ids = {address: _id_of(info, part) for address, info in infos.items()}
        if len(set(ids.values()) - {None}) > 1:
            what = "weights" if part is None else f"adapters or programs named {part!r}"
            return f"different {what}: " + ", ".join(f"{address} has {each}" for address, each in ids.items())
    return None


def _ids_of(info: Info) -> dict[Part, str | None]:
    named = info.adapter_ids | {name: program.digest for name, program in info.programs.items()}
    return {None: info.weights_id, **named}  # type: ignore[dict-item]


def _id_of(info: Info, part: Part) -> str | None:
    return info.weights_id if part is None else _ids_of(info).get(part)


class Replicas:
    def __init__(self, addresses: Sequence[str], pins: Pins, link: LinkSettings) -> None:
        if not addresses:
            raise ValueError("a client needs at least one address")
        self._is_lone = len(addresses) == 1
        self._pins = pins
        self._must_agree = not pins.has_met_a_server  # after a fork, the parent has already chosen among them
        self._infos: dict[Connection, Info] = {}  # the latest of each. They change together with the pins
        self._lock = threading.RLock()
        self.connected: Future[Info] = Future()
        self.connected.set_running_or_notify_cancel()  # shared, so one cancelled waiter must not cancel it
        self.connections: list[Connection] = []
        try:
            for address in addresses:
                connection = Connection(address, link, self._mismatch, self._note_info, self._move)
                self.connections.append(connection)
        except BaseException:
            self.close()
            raise
        self._prefixes: dict[Connection, OrderedDict[int, None]] = {each: OrderedDict() for each in self.connections}
        threading.Thread(target=self._await_welcomes, name="omni-connect", daemon=True).start()

    @property
    def info(self) -> Info:
        """The latest from a server that would take a request. It waits for the first welcome."""
        first = self.connected.result()
        return next((self._infos[each] for each in self.usable([None]) or self._alike([None])), first)

    def usable(self, parts: Sequence[Part] = ()) -> list[Connection]:
        """The replicas that take requests, serve the model that this client first met, and have these parts right."""
        return [each for each in self._alike(parts) if each.is_accepting]

    def in_use_first(self, part: Part) -> list[Connection]:
        """Every replica, beginning with those that a request for this part may run on."""
        return list(dict.fromkeys([*self.usable([part]), *self.connections]))

    def note_push(self, part: Part, taker: Connection) -> None:
        """That replica has taken this client's update or adapter, and the others must match it."""
        with self._lock:
            self._pins.push(part, self._infos[taker])

    def accept_weights(self) -> None:
        with self._lock:
            self._pins.accept([self._infos[each] for each in (*self.usable([None]), *self.usable())])

    def start(self, exchange: Exchange, affinity: Callable[[], bytes]) -> None:
        """`affinity` gives the prompt as bytes, if there is a choice to make."""
        exchange.moves = len(self.connections) - 1
        if self._is_lone:
            self.connections[0].start(exchange)
        elif self.connected.done():
            self._place(exchange, affinity)
        else:
            self.connected.add_done_callback(lambda _: self._place(exchange, affinity))

    def close(self) -> None:
        for connection in self.connections:
            connection.close()

    @property
    def _model(self) -> Info | None:
        """The one that this client first met."""
        return self.connected.result() if self.connected.done() and not self.connected.exception() else None

    def _is_right_model(self, info: Info) -> bool:
        """A lone server is no replica, and may restart with any model."""
        return self._is_lone or (model := self._model) is None or _identity(info) == _identity(model)

    def _mismatch(self, connection: Connection, exchange: Exchange) -> str | None:
        with self._lock:
            if not self._is_right_model(info := self._infos[connection]):
                return f"now serves another model, {_identity(info)}"
            if reason := self._pins.mismatch(info, exchange.parts):
                return f"has restarted or missed an update: {reason}. Push again, or call accept_weights() to go on"
        return None

    def _note_info(self, connection: Connection, info: Info, is_same_run: bool) -> None:
        with self._lock:
            before, self._infos[connection] = self._infos.get(connection), info
            if not self._is_right_model(info):
                return
            if before is not None and is_same_run:
                self._pins.follow(before, info, [self._infos[each] for each in self.usable() if each is not connection])
            self._pins.meet(info)

    def _alike(self, parts: Sequence[Part] = ()) -> list[Connection]:
        if self._model is None:
            return []
        with self._lock:
            known = ((each, self._infos[each]) for each in self.connections if each in self._infos)
            return [each for each, info in known if self._is_right_model(info) and not self._pins.mismatch(info, parts)]

    def _place(self, exchange: Exchange, affinity: Callable[[], bytes]) -> None:
        if error := self.connected.exception():
            exchange.on_error(ServerError(str(error)))
        else:
            self._choose(exchange.parts, affinity).start(exchange)

    def _choose(self, parts: Sequence[Part], affinity: Callable[[], bytes]) -> Connection:
        if not (candidates := self.usable(parts)):
            # It may come back in time. Whatever it then serves, a connection sends nothing to the wrong model.
            return (self._alike(parts) or self._alike() or self.connections)[0]
        prompt = affinity()
        hashes = [hash(prompt[:length]) for length in _PREFIX_LENGTHS if length <= len(prompt)]
        with self._lock:
            loads = {each: each.load for each in candidates}
            limit = min(loads.values()) * _LOAD_RATIO + _LOAD_SLACK
            chosen = max(
                (each for each in candidates if loads[each] <= limit),
                key=lambda each: (sum(prefix in self._prefixes[each] for prefix in hashes), -loads[each]),
            )
            seen = self._prefixes[chosen]
            for prefix in hashes:
                seen[prefix] = None
                seen.move_to_end(prefix)
            while len(seen) > _REMEMBERED_PREFIXES:
                seen.popitem(last=False)
        return chosen

    def _move(self, exchange: Exchange, error: OmniError) -> None:
        """Only a request that has delivered nothing can start again without repeating a row."""
        others = [each for each in self.usable(exchange.parts) if each is not exchange.connection]
        if others and exchange.moves and not exchange.has_begun:
            exchange.moves -= 1
            min(others, key=lambda each: each.load).start(exchange)
        else:
            exchange.on_error(error)

    def _await_welcomes(self) -> None:
        pending = welcomes = {connection.first_welcome for connection in self.connections}
        while pending and all(each.exception() for each in welcomes - pending):
            pending = wait(pending, return_when="FIRST_COMPLETED").not_done
        wait(pending, _STRAGGLER_SECONDS)
        infos = {each.address: self._infos[each] for each in self.connections if each in self._infos}
        if len({_identity(info) for info in infos.values()}) > 1:
            models = ", ".join(f"{address} has {_identity(info)}" for address, info in infos.items())
            self.connected.set_exception(ServerError(f"the replicas serve different models: {models}"))
        elif self._must_agree and (difference := _describe_difference(infos)):
            advice = "connect to each one alone, and give them the same"
            self.connected.set_exception(ServerError(f"the replicas serve {difference}. To mend that, {advice}"))
        elif infos:
            self.connected.set_result(next(iter(infos.values())))
        else:
            self.connected.set_exception(ServerError("; ".join(str(each.exception()) for each in welcomes)))


def _identity(info: Info) -> str:
    name = info.model if info.revision is None else f"{info.model} at {info.revision}"
    return f"{name} ({info.dtype}, {info.num_layers} layers, {info.hidden_size} wide, config_id {info.config_id})"
