"""A small model to record, and the real command to serve it."""

import http.client
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlencode

import numpy as np

import dataflow as df

HOSTILE = '<script>window.hacked=1<script><img src=x onerror="window.hacked=1">\'\\&amp;<!--層é'
# No slash can be part of a folder's name, but a scope can close a script.
HOSTILE_SCOPE = f"{HOSTILE}</script>"


def two_towers(scope="left", right="CPU:1"):
    """The fetches and feeds of a training step. One tower hints at a device that is missing."""
    rng = np.random.default_rng(0)
    x = df.placeholder(df.float32, [None, 16], name="x")
    towers = []
    for name, device, soft in ((scope, "GPU:7", True), ("right", right, False)):
        with df.name_scope(name), df.device(device, soft=soft):
            w = df.Variable(np.float32(rng.normal(size=(16, 16))), name="w")
            towers.append(df.matmul(x, w, name="product"))
    with df.name_scope("head"), df.device("CPU:0"):
        loss = df.reduce_mean(df.square(towers[0] + towers[1]))
    step = df.train.GradientDescentOptimizer(0.01).minimize(loss)
    summary = df.summary.scalar("loss" if scope == "left" else scope, loss)
    return [loss, step, summary], {x: np.float32(rng.normal(size=(8, 16)))}


def record(logdir, session=df.Session, steps=5, **model):
    """The losses."""
    with df.Graph().as_default():
        fetches, feeds = two_towers(**model)
        with session(devices=[df.LogicalDevice("CPU")] * 2, logdir=logdir) as sess:
            return [sess.run(fetches, feeds)[0] for _ in range(steps)]


class Server:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}/"

    def request(self, path, method="GET", headers=None):
        """The status and the body. The path is sent as it is."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request(method, path, headers=headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def ask(self, question, **query):
        return json.loads(self.request(f"/api/{question}?{urlencode(query)}")[1])


@contextmanager
def serving(logdir):
    command = [sys.executable, "-m", "workers.cli", "dashboard", str(logdir), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(int(re.search(r"//127\.0\.0\.1:(\d+)/", process.stdout.readline())[1]))
        finally:
            process.kill()
