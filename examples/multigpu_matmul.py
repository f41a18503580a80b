"""Two chains of ten 1024² products, summed: pinned by hand, and then left to the placer.

python examples/multigpu_matmul.py
"""

import argparse
import time

import numpy as np

import dataflow as df


def chain(matrix):
    product = matrix
    for _ in range(10):
        product = df.matmul(product, matrix)
    return product


def report(title, session, total, ends):
    plan = session.plan(total)
    value = session.run(total)  # the first run compiles
    start = time.perf_counter()
    for _ in range(3):
        session.run(total)
    seconds = (time.perf_counter() - start) / 3
    print(f"{title}: {seconds * 1e3:.0f} ms, predicted {plan.predicted_seconds * 1e3:.0f} ms")
    for end in ends:
        print(f"  {plan.explain(end)}")
    return value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    size = parser.parse_args().size
    random = np.random.default_rng(0)
    matrices = (random.standard_normal((2, size, size)) / size**0.5).astype(np.float32)

    # Two GPUs if there are two, two halves of a single one, or else two shares of the CPU.
    one_gpu = sum(device.kind == "GPU" for device in df.list_devices()) == 1
    with df.Session(devices=[df.LogicalDevice("GPU", index=0)] * 2 if one_gpu else 2) as session:
        ends = []
        for device, matrix in zip(session.devices, matrices, strict=True):
            with df.device(device.name):
                ends.append(chain(df.Variable(matrix)))
        by_hand = report("Pinned by hand", session, ends[0] + ends[1], ends)

        ends = [chain(df.Variable(matrix)) for matrix in matrices]
        placed = report("With no hints", session, ends[0] + ends[1], ends)

    np.testing.assert_allclose(placed, by_hand, rtol=1e-4, atol=1e-5)
    print("Both give the same sum.")


if __name__ == "__main__":
    main()
