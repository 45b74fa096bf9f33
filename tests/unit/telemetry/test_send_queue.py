import math

import pytest
import zmq

from bridge.telemetry.send_queue import BURST, MOST_EVENTS, SendQueue


@pytest.fixture
def ends(stack):
    context = stack.enter_context(zmq.Context())
    near, far = (stack.enter_context(context.socket(zmq.PAIR)) for _ in range(2))
    near.bind("inproc://events")
    far.connect("inproc://events")
    return SendQueue(near), far


def topics_at(socket):
    return [socket.recv_multipart()[0] for _ in iter(lambda: socket.poll(0), 0)]


def test_a_full_queue_drops_events_but_keeps_positions_in_their_place(ends):
    queue, far = ends
    queue.add([(b"kept", b"")], MOST_EVENTS)
    queue.add([(b"dropped", b"")], 1)
    queue.add([(b"position", b"")], 0)
    queue.send_for(math.inf)
    queue.add([(b"later", b"")], 1)
    queue.send_for(math.inf)
    assert topics_at(far) == [b"kept", b"position", b"later"]
    assert not queue and queue.next_due(0) == math.inf


@pytest.mark.parametrize("count", [BURST, BURST + 1, 3 * BURST])
def test_a_run_is_encoded_as_it_is_sent_and_goes_on_where_it_stopped(ends, count):
    (queue, far), encoded, topics = ends, [], [b"%d" % n for n in range(count)]
    queue.add(((encoded.append(topic) or topic, b"") for topic in topics), count)
    assert not encoded
    queue.send_for(-1)
    assert topics_at(far) == encoded == topics[:BURST] and queue.next_due(0) < math.inf
    queue.send_for(math.inf)
    assert topics_at(far) == topics[BURST:] and not queue
