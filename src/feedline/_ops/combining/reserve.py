"""Reads a stream a little ahead, for steps that draw from several at once."""

from collections import deque
from collections.abc import Callable

from feedline._core.stage import Chunk, Stage, State, joined_chunks, resumed
from feedline._ops.streams import stream_is_shorter
from feedline.errors import StateError


class BufferedInput:
    """Its state: the input's before the oldest chunk that it holds, and what is used of that."""

    def __init__(self, open_input: Callable[[State], Stage], state: State) -> None:
        mark, self._used = resumed(state, None, 0)
        if type(self._used) is not int or self._used < 0:
            raise StateError(f"The state is damaged: no stream has the position {state!r}.")
        self._stage = open_input(mark)
        self._chunks: deque[tuple[State, Chunk]] = deque()
        self._mark = mark
        self.held = -self._used
        self.ended = False

    def fill(self, count: int) -> int:
        """Reads until it holds `count` elements or the input ends. Returns how many it holds."""
        while self.held < count and not self.ended:
            if (chunk := self._stage.read(count - self.held)) is None:
                self.ended = True
                break
            mark, self._mark = self._mark, self._stage.state()
            self.held += len(chunk)
            if self.held > 0:
                self._chunks.append((mark, chunk))
            else:
                self._used -= len(chunk)
        if self.held < 0:
            raise stream_is_shorter()
        return self.held

    def take(self, count: int) -> Chunk:
        """The next `count` of the elements that it holds."""
        self.held -= count
        parts = []
        while count:
            chunk = self._chunks[0][1]
            stop = min(self._used + count, len(chunk))
            parts.append(chunk.slice(self._used, stop))
            count -= stop - self._used
            self._used = stop
            if stop == len(chunk):
                self._chunks.popleft()
                self._used = 0
        return joined_chunks(parts)

    def state(self) -> State:
        return (self._chunks[0][0] if self._chunks else self._mark, self._used)

    def close(self) -> None:
        self._stage.close()
