"""Inference with ResNet-18 and MiniLM, beside onnxruntime on the same cores.

    python -m benchmarks.onnx_models [--cores N] [--driver intel] [--seconds S]

The two take turns, a few runs at a time, so that both meet the same noise. The target is at most
1.25 times onnxruntime's time.
"""

import argparse
import os
import time

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import dataflow as df
from examples import resnet18

TOKENS = 128
TURNS = 8


def resnet(batch, rng):
    return resnet18.exported(), {"images": rng.normal(size=(batch, 3, 224, 224)).astype("float32")}


def minilm(batch, rng):
    ids = rng.integers(1000, 30000, (batch, TOKENS))
    arrays = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), arrays


def timed(runs, seconds):
    """Each one's times. A turn's first run only warms the caches, and lets the other's idle."""
    times = [[] for _ in runs]
    for _ in range(TURNS):
        for run, found in zip(runs, times, strict=True):
            run()
            end = time.perf_counter() + seconds / TURNS / len(runs)
            while (start := time.perf_counter()) < end:
                run()
                found.append(time.perf_counter() - start)
    return [np.array(found) * 1e3 for found in times]


def compare(workload, arguments):
    rng = np.random.default_rng(0)
    path, _ = workload(1, rng)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.cores
    options.add_session_config_entry("session.force_spinning_stop", "1")
    theirs = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    device = df.LogicalDevice("CPU", cores=arguments.cores, driver=arguments.driver)
    with df.Graph().as_default(), df.Session(devices=[device]) as sess:
        model = df.onnx.load(path)
        for batch in arguments.batches:
            _, arrays = workload(batch, rng)
            fetches = list(model.outputs.values())
            feeds = {model.inputs[name]: array for name, array in arrays.items()}
            runs = (lambda f=fetches, x=feeds: sess.run(f, x), lambda x=arrays: theirs.run(None, x))
            np.testing.assert_allclose(runs[0]()[0], runs[1]()[0], rtol=1e-3, atol=1e-3)
            ours, other = timed(runs, arguments.seconds)
            print(f"{workload.__name__}, batch {batch}, {sess.devices[0].driver}")
            for label, share in (("fastest", 0), ("median", 50), ("99th percentile", 99)):
                a, b = np.percentile(ours, share), np.percentile(other, share)
                print(f"  {label:16}{a:9.1f} ms   onnxruntime {b:9.1f} ms   {a / b:.2f}×")
            a, b = (1e3 * batch / np.median(x) for x in (ours, other))
            print(f"  {'throughput':16}{a:9.1f} /s   onnxruntime {b:9.1f} /s   {len(ours)} runs")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--driver")
    parser.add_argument("--seconds", type=float, default=6, help="for each model and batch size")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--only", choices=["resnet", "minilm"])
    arguments = parser.parse_args()
    for workload in (resnet, minilm):
        if arguments.only in (None, workload.__name__):
            compare(workload, arguments)


if __name__ == "__main__":
    main()
