"""Reads a stream ahead of its caller, on the caller's thread or on one of its own."""

from collections import deque
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from time import perf_counter

from feedline._core.blocks import Columns, Items
from feedline._core.node import Node
from feedline._core.parallelism import AUTOTUNE, Abandoned, stop_if_abandoned
from feedline._core.stage import MOST_AT_ONCE, Chunk, Run, Stage, State, joined_chunks
from feedline._runtime.executors.base import outcomes, raising
from feedline._runtime.run import Skip, iteration_of
from feedline._runtime.threads import POLL_SECONDS, ThreadGroup
from feedline.errors import FeedlineError

_TUNED_ELEMENTS, _TUNED_SECONDS = 4, 0.02


@dataclass(slots=True)
class Fetched:
    """One read of a stream; or, without a chunk, its end or the error that ended it."""

    chunk: Chunk | None
    state: State
    skips: list[Skip]
    error: BaseException | None = None


class Lookahead:
    """Reads a stream ahead of its caller, without letting that show in states, errors or counts.

    `fetch` may run on another thread than `deliver`.
    """

    def __init__(self, run: Run, node: Node, epoch: int, state: State) -> None:
        self._run, self._skips = run, list[Skip]()
        self._upstream = iteration_of(run).deferring(self._skips).open(node, epoch, state)
        self.state: State = self._upstream.state()
        """The state after the last element that was delivered."""
        self.close = self._upstream.close
        self.expect_groups_of = self._upstream.expect_groups_of

    def fetch(self, count: int = 1, caught: type[BaseException] = Exception) -> Fetched:
        """The caller must take all `count` elements at once: there is no state between them."""
        try:
            held = Fetched(self._upstream.read(count), self._upstream.state(), [])
        except caught as error:
            held = Fetched(None, None, [], error)
        if self._skips:
            held.skips, self._skips[:] = self._skips[:], []
        return held

    def deliver(self, held: Fetched) -> None:
        while held.skips:
            self._run.skipped(*held.skips.pop(0))
        if held.error is not None:
            raise held.error
        self.state = held.state


class BackgroundStage(ThreadGroup, Stage):
    """As `run.open(node, epoch, state)`, with up to `ahead` elements made before they are read.

    The state counts only what was read from it, and an error waits for its place.
    """

    def __init__(
        self, run: Run, node: Node, epoch: int, state: State, *, ahead: int = AUTOTUNE
    ) -> None:
        self._source = Lookahead(run, node, epoch, state)
        self._step, self._resources = node.label, iteration_of(run).resources
        self._tuned, self._most = ahead == AUTOTUNE, max(ahead, 1)
        self._most_read, self._given = 1, 0
        self._held: deque[Fetched] = deque()
        # Queues serve as signals, since Ctrl-C can leave a condition locked.
        self._taken: SimpleQueue[None] = SimpleQueue()
        self._made: SimpleQueue[None] = SimpleQueue()
        self._started = False
        super().__init__()
        self._resources.add(self)

    def start(self) -> None:
        """Begins the work now, and not at the first read."""
        if not self._started and not self.halt.requested:
            self._started = True
            self.spawn(self._produce, "prefetch")

    def _produce(self) -> None:
        made, size, room = 0, 0.0, 1
        try:
            while True:
                while len(self._held) >= room and not self.halt.requested:
                    self._taken.get()
                stop_if_abandoned()
                began = perf_counter()
                held = self._computed()
                # Weighing costs as much as making a cheap element.
                if held.chunk is not None and (made % 16 == 0 or size > 1 << 16):
                    size = max(held.chunk.block.nbytes(), 0.9 * size, 1)
                    fitting = int(self._resources.bytes_each() / size)
                    room = max(1, min(self._wanted(perf_counter() - began), fitting))
                made += 1
                self._held.append(held)
                _signal(self._made)
                if held.chunk is None:
                    return
                del held
        finally:
            # Here, since a generator can only be closed by the thread that runs it.
            self._source.close()

    def _wanted(self, seconds: float) -> int:
        if not self._tuned:
            return self._most
        quick = min(int(_TUNED_SECONDS / max(seconds, 1e-9)), MOST_AT_ONCE, self._given)
        return max(_TUNED_ELEMENTS, 2 * self._most_read, quick)

    def _computed(self) -> Fetched:
        held = self._source.fetch(caught=BaseException)
        if isinstance(held.error, Abandoned):
            held.error = None  # Its traceback holds `held`, a cycle that would keep every result.
            raise Abandoned
        if held.chunk is not None and not isinstance(held.chunk.block, (Columns, Items)):
            held.chunk = held.chunk.holding(raising(outcomes(held.chunk.block, BaseException)))
        return held

    def read(self, count: int) -> Chunk | None:
        self.start()
        self._most_read = max(self._most_read, count)
        if not self._held:
            self._wait()
        chunks: list[Chunk] = []
        while self._held and len(chunks) < count:
            chunk = self._held[0].chunk
            if chunks and (chunk is None or chunk.pass_id != chunks[0].pass_id):
                break
            self._source.deliver(self._held[0])
            if chunk is None:
                return None
            self._held.popleft()
            chunks.append(chunk)
        self._given += len(chunks)
        _signal(self._taken)
        return joined_chunks(chunks)

    def _wait(self) -> None:
        self.refuse_if_inherited(f"The thread that prefetches {self._step}")
        if not self._threads and not self.halt.requested:
            self._held.append(self._source.fetch())
        while not self._held:
            stop_if_abandoned()
            if self.halt.requested:
                raise FeedlineError(f"{self._step} was stopped: its iterator has been closed.")
            try:  # With `suppress`, a Ctrl-C would be printed below a traceback of `Empty`.
                self._made.get(timeout=POLL_SECONDS)
            except Empty:
                continue

    def state(self) -> State:
        return self._source.state

    def wake(self) -> None:
        self._taken.put(None)
        self._made.put(None)

    def release(self) -> None:
        self._held.clear()
        if not self._threads:
            self._source.close()


def _signal(queue: SimpleQueue[None]) -> None:
    if queue.empty():
        queue.put(None)
