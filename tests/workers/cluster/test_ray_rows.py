"""Ray Data as a source. The Session comes first, so that Ray Data finds the private Ray."""

import json
from contextlib import suppress

import numpy as np
import pytest

import dataflow as df
from tests.placement.strategies.models import numpy_devices


def test_devices_read_their_own_rows_and_the_driver_feeds_only_tickets(tmp_path):
    strategy = df.distribute.MirroredStrategy(shares=[3, 1])
    with df.Session(devices=numpy_devices(2), strategy=strategy) as session:
        import ray.data

        pixels = np.arange(50 * 600, dtype=np.float32).reshape(50, 20, 30)
        rows = ray.data.from_numpy(np.split(pixels, [7, 8, 30]))
        dataset = df.data.Dataset.from_ray(rows, 16).repeat(2).prefetch(2)
        assert dataset.element_spec == {"data": df.TensorSpec([None, 20, 30])}
        sums = df.reduce_sum(dataset.make_one_shot_iterator().get_next()["data"], [1, 2])
        df.Variable(0)
        saver = df.train.Saver()

        plan = session.plan(sums)
        fed = [x["bytes"] for x in json.loads(plan.to_json())["transfers"] if x["kind"] == "feed"]
        assert (sorted(fed), plan.transfers) == ([4 * 16, 12 * 16], [])
        found = [session.run(sums)]
        path = saver.save(session, tmp_path / "model")
        with suppress(df.errors.OutOfRangeError):
            while True:
                found.append(session.run(sums))
        assert [len(batch) for batch in found] == [16, 16, 16, 2] * 2
        np.testing.assert_allclose(np.concatenate(found), [*pixels.sum((1, 2))] * 2, rtol=1e-6)
        saver.restore(session, path)
        np.testing.assert_array_equal(session.run(sums), found[1])
        with pytest.raises(df.errors.UnimplementedError, match="in Ray Data"):
            dataset.shuffle(4)
