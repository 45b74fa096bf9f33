"""A subscriber for sinks, which take events in batches."""

import time

import zmq
import zmq.backend

from bridge.telemetry.events import Event, Position, unpack
from bridge.telemetry.subscriber import Subscriber

_BATCH = 2048
_GATHER_S = 0.01  # waking for each event would cost more than handling it
_NOBLOCK = int(zmq.NOBLOCK)
_receive_frame = zmq.backend.Socket.recv  # without the Python wrapper


class BatchSubscriber(Subscriber):
    _is_behind = False

    @property
    def has_stopped(self) -> bool:
        """Whether the worker has exited on purpose."""
        return self._stopped

    def ask_position(self, timeout_s: float) -> Position:
        """The worker answers once it has sent or dropped every earlier event."""
        with Subscriber(self._transport.endpoint, timeout_s) as newcomer:
            return Position(newcomer._seq, False, newcomer._mark_seq)

    def give_up_before(self, position: Position) -> None:
        """Counts as lost the events up to there that have not come."""
        seq = max(position.seq, self._seq)
        mark_seq = max(position.mark_seq, self._mark_seq)
        self._account_for(Position(seq, self._stopped, mark_seq))

    def batch(self, timeout_s: float) -> list[Event]:
        """The events that have come, after a wait for the first. Raises as `receive` does."""
        try:
            batch = [self.receive(timeout_s)]
        except TimeoutError as error:
            if type(error) is not TimeoutError:  # the worker's silence
                raise
            return []
        socket = self._socket
        if not self._is_behind:
            time.sleep(_GATHER_S)
        while len(batch) < _BATCH and not self._stopped:
            try:
                topic = _receive_frame(socket, _NOBLOCK)
            except zmq.Again:
                break
            self._account_for(message := unpack(topic, _receive_frame(socket)))
            if isinstance(message, Event):
                batch.append(message)
        self._is_behind = len(batch) == _BATCH
        return batch
