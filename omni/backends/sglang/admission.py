"""A request can't be parked inside SGLang, so it waits here until its whole output fits the byte budget."""

from collections import Counter, deque
from collections.abc import Iterator

from omni.config import MB
from omni.transport.framing import DTYPES
from omni.transport.messages import Info, Options
from omni.transport.streams import POSITION_BYTES
from scheduling.outbox import Budget
from scheduling.output import Output
from scheduling.reader import Reader
from scheduling.request import Request
from scheduling.sampling import Sampling

_LOGPROB_BYTES = 64


def check_size(options: Options, num_layers: int, num_prompt_tokens: int, info: Info, share_bytes: int) -> None:
    """Refuse a request that could never be admitted. `num_layers` is how many it captures."""
    size = _logprob_bytes(options, num_prompt_tokens)
    if (capture := options.capture) is not None and capture.pool is None:
        end = num_prompt_tokens + max(0, options.max_tokens - (not capture.include_last))
        num_rows = len(Reader(positions=capture.select(num_prompt_tokens)).owed(0, end))
        computed_as = info.dtype if capture.is_raw else "float32"
        item_bytes = min(DTYPES[computed_as].itemsize, DTYPES[capture.dtype or computed_as].itemsize)
        size += num_rows * (num_layers * capture.width(info.hidden_size) * item_bytes + POSITION_BYTES)
    if size > share_bytes:
        raise ValueError(
            f"this request can return {size / MB:.4g} MB, which the SGLang backend must reserve at once, but a client "
            f"may hold {share_bytes / MB:.4g} MB (half of --max-buffered-mb): capture less, or lower max_tokens"
        )


def _logprob_bytes(options: Sampling, num_prompt_tokens: int) -> int:
    fixed = 1 + len(options.logprob_token_ids)
    count = options.max_tokens * (fixed + (options.logprobs or 0)) if options.wants_logprobs else 0
    if options.prompt_logprobs is not None:
        count += (num_prompt_tokens - 1) * (fixed + options.prompt_logprobs)
    return count * _LOGPROB_BYTES


class Admission:
    """Clients take turns, each with its own queue, so one that has stopped reading holds back only itself."""

    def __init__(self) -> None:
        self._queues: dict[Budget, dict[Request, None]] = {}  # by the client's share
        self._shares: dict[Request, Budget] = {}
        self._reserved: dict[Reader, int] = {}
        self._total: Budget | None = None
        self.num_parked = 0  # requests that waited for bytes when last tried

    def __len__(self) -> int:
        return len(self._shares)

    def add(self, request: Request) -> None:
        channel = request.readers[0].channel
        assert channel is not None
        self._shares[request], self._total = channel.share, channel.total
        self._queues.setdefault(channel.share, {})[request] = None

    def remove(self, request: Request) -> None:
        """Forget a finished request. Its readers gave their reservations back when they closed."""
        self._dequeue(request)
        for reader in request.readers:
            self._reserved.pop(reader, None)

    def admit(self, limit: int) -> Iterator[Request]:
        """Up to `limit` requests, each with its output reserved."""
        if (total := self._total) is None:
            return
        total.wanted = self.num_parked = 0
        turns = deque(self._queues)
        while turns and limit > 0:
            share = turns.popleft()
            request = next(iter(self._queues[share]))
            sizes = _sizes(request)
            if not _fit_shares(sizes):
                self.num_parked += len(self._queues[share])
                continue
            if total.used + sum(sizes.values()) > total.limit:
                # No one overtakes it, and the outbox fails stalled streams until it fits.
                total.wanted = sum(sizes.values())
                self.num_parked = len(self)
                return
            for reader, size in sizes.items():
                reader.reserve(size)
            self._reserved |= sizes
            self._dequeue(request)
            if share in self._queues:
                self._queues[share] = self._queues.pop(share)
                turns.append(share)
            limit -= 1
            yield request

    def spend(self, output: Output) -> None:
        """Call before publishing, which charges the chunk itself."""
        reader = output.reader
        if reserved := self._reserved.get(reader):
            num_logprobs = sum(len(entry) for entry in (*output.logprobs, *output.prompt_logprobs) if entry)
            size = min(reserved, len(output.positions) * reader.row_bytes + num_logprobs * _LOGPROB_BYTES)
            self._reserved[reader] -= size
            reader.reserve(-size)

    def _dequeue(self, request: Request) -> None:
        if (share := self._shares.pop(request, None)) is not None:
            del self._queues[share][request]
            if not self._queues[share]:
                del self._queues[share]


def _sizes(request: Request) -> dict[Reader, int]:
    """A lossy watcher reserves nothing: it loses the rows that it has no credit for."""
    logprob_bytes = _logprob_bytes(request.sampling, request.num_prompt_tokens)
    return {
        reader: len(reader.owed(0, request.end_position)) * reader.row_bytes + logprob_bytes
        for reader in request.readers
        if reader.lossless and not reader.closed
    }


def _fit_shares(sizes: dict[Reader, int]) -> bool:
    needed: Counter[Budget] = Counter()
    for reader, size in sizes.items():
        channel = reader.channel
        assert channel is not None
        needed[channel.share] += size
        if channel.share.used + needed[channel.share] > channel.share.limit:
            channel.note_blocked()  # a watcher that keeps requests waiting is failed in time
            return False
    return True
