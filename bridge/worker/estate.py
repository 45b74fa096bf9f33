"""What each worker inherits from the supervisor, by being forked from it."""

import mmap
import socket
from dataclasses import dataclass, field

from bridge._native import Segments
from bridge.config import Settings
from bridge.endpoint import Endpoint
from bridge.keys import Keys


@dataclass(slots=True)
class Estate:
    endpoint: Endpoint
    settings: Settings
    capacity_bytes: int
    segments: Segments
    journal_words: memoryview
    facts: mmap.mmap
    # They keep listening between workers, so a client that connects just then only waits.
    requests: dict[str, socket.socket]  # by URL, the local one first
    events: dict[str, socket.socket]
    attach: socket.socket
    keys: Keys | None
    seats: dict[int, socket.socket] = field(default_factory=dict)  # attach sockets, by session
