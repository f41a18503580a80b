"""Every exact strategy trains as one device does, and resumes from any other's checkpoint."""

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.oracle import Oracle
from tests.placement.strategies.models import MODELS, assert_same_state, dense, numpy_devices

# Each with its number of devices.
EXACT = [
    (3, df.distribute.MirroredStrategy(shares=[5, 1, 3])),
    (1, df.distribute.MirroredStrategy(microbatches=4)),
    (3, df.distribute.MirroredStrategy(shard_optimizer=True)),
    (2, df.distribute.MirroredStrategy(shares="auto", microbatches=3, shard_optimizer=True)),
    (3, df.distribute.ShardedStrategy(shares=[5, 0, 3])),
    (4, df.distribute.ShardedStrategy(tensor_parallel=2, microbatches=2)),
    (3, df.distribute.ParameterServerStrategy()),
    (5, df.distribute.ParameterServerStrategy(servers=2)),
    (3, df.distribute.PipelineStrategy()),
    (2, df.distribute.AutoStrategy()),
]


@pytest.mark.parametrize(("count", "strategy"), EXACT, ids=str)
@pytest.mark.parametrize("build", MODELS)
def test_twenty_steps_match_one_device(build, count, strategy, local_session):
    model, oracle = build(), Oracle()
    expected = model.train(oracle)
    session = local_session(devices=numpy_devices(count), strategy=strategy)
    losses = model.train(session)
    assert losses[-5:].mean() < losses[0] / 2
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert_same_state(model.state(session), model.state(oracle))


def test_a_checkpoint_resumes_under_any_other_strategy(local_session, tmp_path):
    model, oracle, saver = dense(), Oracle(), df.train.Saver()
    expected = model.train(oracle, range(4))
    sessions = [
        local_session(devices=numpy_devices(count), strategy=strategy)
        for count, strategy in [(1, None), *EXACT]
    ]
    paths = []
    for number, session in enumerate(sessions):
        model.train(session, range(2))
        paths.append(saver.save(session, tmp_path / str(number) / "model"))
    for session in sessions:
        for path in paths:
            saver.restore(session, path)
            np.testing.assert_allclose(model.train(session, range(2, 4)), expected[2:], rtol=1e-4)
        assert_same_state(model.state(session), model.state(oracle))
