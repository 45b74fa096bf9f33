"""A web server calls a model in another process, which could have any other Python environment."""

import json
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import bridge


def run_model(endpoint: str) -> None:
    for request in bridge.connect(endpoint).channel("model").requests():
        if request.value.size:
            request.reply(request.value / request.value.sum())
        else:
            request.fail("the input is empty")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        x = np.array(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), "float32")
        try:
            answer = {"shares": model.request(x).tolist()}
        except bridge.RequestFailed as error:
            answer = {"error": str(error)}
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


if __name__ == "__main__" and sys.argv[1:]:
    run_model(sys.argv[1])
elif __name__ == "__main__":
    with (
        bridge.serve() as worker,
        bridge.connect(worker.endpoint).channel("model") as model,
        subprocess.Popen([sys.executable, __file__, worker.endpoint]),
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        post = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        for body in (b"[1, 3]", b"[]"):
            print(post(f"http://127.0.0.1:{server.server_port}", body).read().decode())
        server.shutdown()
        model.finish()
