import msgpack
import pytest
import zmq


@pytest.fixture
def dial(stack):
    context = stack.enter_context(zmq.Context())

    def connect(worker):
        socket = stack.enter_context(context.socket(zmq.REQ))
        socket.linger, socket.rcvtimeo = 0, 20_000
        socket.connect(worker.endpoint)

        def ask(request, *pieces):
            header = request if isinstance(request, bytes) else msgpack.packb(request)
            socket.send_multipart([header, *pieces])
            reply, *data = socket.recv_multipart()
            return msgpack.unpackb(reply) | {"data": b"".join(data)}

        return ask

    return connect


@pytest.fixture
def ask(dial, worker):
    return dial(worker)
