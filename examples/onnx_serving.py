"""Serves an ONNX model over HTTP on loopback, with Ray Serve. It needs `pip install ray[serve]`.

With no model, it trains and exports a line, serves that, asks it one question and ends.

    curl -d '{"x": [[1], [2]]}' http://127.0.0.1:8000
"""

import argparse
import http.client
import json
import os
import signal
import tempfile
from pathlib import Path

import numpy as np

import dataflow as df


class Server:
    """Takes JSON that maps input names to nested lists, and answers in the same form."""

    def __init__(self, path):
        from ray.serve._private import replica

        # Each replica is about to open a gRPC port on every interface, and Serve has no setting.
        bind = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")
        with df.Graph().as_default():
            self.model = df.onnx.load(path, trainable=False, dynamic_batch=True)
            self.session = df.Session()

    async def __call__(self, request):
        from starlette.responses import JSONResponse

        try:
            given = await request.json()
            feeds = {x: np.array(given[name]) for name, x in self.model.inputs.items()}
            outputs = self.session.run(self.model.outputs, feeds)
        except (KeyError, TypeError, ValueError, df.errors.InvalidArgumentError) as error:
            problem = {"error": str(error), "inputs": list(self.model.inputs)}
            return JSONResponse(problem, status_code=400)
        return {name: value.tolist() for name, value in outputs.items()}


def export_line(sess, path):
    x, slope = df.placeholder(df.float32, [None, 1]), df.Variable(0.0)
    step = df.train.GradientDescentOptimizer(0.1).minimize(df.reduce_mean((x * slope - 3 * x) ** 2))
    for _ in range(40):
        sess.run(step, {x: [[1], [2]]})
    df.onnx.export(sess, {"x": x}, {"y": x * slope}, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", type=Path, help="serve this until Ctrl-C")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()

    # Serve otherwise gives up on a proxy that a busy machine is slow to start.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.model.resolve() if arguments.model else Path(folder, "line.onnx")
        # The Session comes first: it starts a Ray that stays on loopback, and Serve then joins it.
        # A Ray that Serve started would listen everywhere, and ask cloud metadata addresses.
        with df.Session() as sess:
            if not arguments.model:
                export_line(sess, path)

        import ray
        from ray import serve

        if not ray.is_initialized():
            raise SystemExit("The Session started no Ray. Take `ray` out of DATAFLOW_DISABLE.")
        serve.start(http_options={"host": "127.0.0.1", "port": arguments.port})
        # The cores are left to the replica's Session.
        serve.run(serve.deployment(Server, ray_actor_options={"num_cpus": 0}).bind(path))
        print(f"Serving on http://127.0.0.1:{arguments.port}", flush=True)
        if arguments.model:
            signal.pause()
        else:
            connection = http.client.HTTPConnection("127.0.0.1", arguments.port)
            connection.request("POST", "/", json.dumps({"x": [[1], [2], [5]]}))
            print("Answer:", connection.getresponse().read().decode())


if __name__ == "__main__":
    main()
