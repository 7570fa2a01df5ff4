"""Accounts for each request that a server gets: in its key's quota and totals, the access log and a trace."""

import copy
from collections import defaultdict
from functools import partial

from omni.config import ServerConfig
from omni.transport.access_log import AccessLog
from omni.transport.caller import Caller
from omni.transport.messages import Stats, Submit
from omni.transport.quotas import Quotas
from omni.transport.telemetry import Traces
from omni.transport.usage import Totals, Usage


class Ledger:
    """For one thread. `role` names its spans."""

    def __init__(self, config: ServerConfig, role: str) -> None:
        self.quotas = Quotas()
        self._role = role
        self._totals: dict[str, Totals] = defaultdict(Totals)  # by the key's name
        self._log = None if config.access_log is None else AccessLog(config.access_log)
        self._traces = None if config.otlp_traces_endpoint is None else Traces(config.otlp_traces_endpoint)

    def begin(self, submit: Submit, usage: Usage, model: str) -> None:
        """Before any check, so that a refusal is accounted for too."""
        request_id = submit.request_id if submit.route is None else submit.route.request_id
        usage.on_end = partial(self._end, request_id, model)
        if self._traces is not None:
            self._traces.begin(usage, self._role, submit.trace)

    def totals_for(self, caller: Caller) -> dict[str, Totals]:
        return {name: copy.deepcopy(each) for name, each in self._totals.items() if caller.admin or name == caller.name}

    def stats_for(self, caller: Caller, stats: Stats) -> Stats:
        """The server's own counts would tell when others' requests run, and how long they are."""
        if caller.admin:
            return stats
        generated = self._totals[caller.name].generated_tokens
        return Stats(running=self.quotas.num_open(caller), generated_tokens=generated, paused=stats.paused)

    def _end(self, request_id: str, model: str, usage: Usage) -> None:
        self.quotas.settle(usage)
        self._totals[usage.caller.name].add(usage)
        if self._traces is not None:
            self._traces.end(usage, {"omni.request_id": request_id, "gen_ai.request.model": model or None})
        if self._log is not None and not usage.caller.is_logged:
            self._log.write(usage, protocol="zmq", request_id=request_id)
