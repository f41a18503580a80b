"""Variables by name, their initialisers and their methods."""

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.train.peers import on_both


def test_names_sharing_and_collections_follow_tensorflow():
    def program(m, run):
        def block():
            with m.variable_scope(None, "block"):
                return m.get_variable("w", [2])

        first = m.constant_initializer(3.0)
        with m.name_scope("ignored"), m.variable_scope("a", None, None, first, m.nn.l2_loss) as a:
            made = [
                block(),
                block(),
                m.get_variable("n", initializer=7, trainable=False, regularizer=lambda _: None),
            ]
            op = m.add(made[0], 1, name="sum")
            with m.variable_scope("b", dtype=m.float64):
                made.append(m.get_variable("w", [], regularizer=lambda _: None))
                m.get_variable_scope().reuse_variables()
                assert m.get_variable("w") is made[-1]
            assert not m.get_variable_scope().reuse
        with m.variable_scope("a", reuse=True):
            assert [block(), block()] == made[:2]
        with m.variable_scope("elsewhere"), m.variable_scope(a, reuse=m.AUTO_REUSE):
            assert m.get_variable("block/w") is made[0]
            made.append(m.get_variable("new", [1], collections=[m.GraphKeys.LOCAL_VARIABLES]))
        run([m.global_variables_initializer(), m.local_variables_initializer()])
        lists = made, m.trainable_variables(), m.local_variables(), a.global_variables()
        names = [[f"{x.name} {x.dtype.base_dtype.name}" for x in listed] for listed in lists]
        return names, op.name, run(made), run(m.get_collection(m.GraphKeys.REGULARIZATION_LOSSES))

    on_both(program)


@pytest.mark.parametrize(
    ("reuse", "arguments", "complaint"),
    [
        (None, ("w", [2]), r"variable 'a/w' \(test_scopes.py:\d+\) exists already"),
        (True, ("v", [2]), "has made no 'a/v'"),
        (True, ("w", [3]), "shapes"),
        (True, ("w", [2], df.int32), "It is float32"),
        (None, ("v", [None]), "needs a fixed shape"),
        (None, ("v", [2], None, "glorot"), "No initialiser is named"),
        (None, ("v", [2], None, [1.0, 2, 3]), "differ"),
    ],
)
def test_a_wrong_request_is_refused(reuse, arguments, complaint):
    with df.variable_scope("a"):
        df.get_variable("w", [2])
    with df.variable_scope("a", reuse=reuse), pytest.raises(ValueError, match=complaint):
        df.get_variable(*arguments)


@pytest.mark.parametrize(
    ("initializer", "deviation", "limit"),
    [
        (None, (2 / 900) ** 0.5, 3**0.5),
        ("glorot_normal", (2 / 900) ** 0.5, 2.28),
        (df.initializers.he_normal(), (2 / 300) ** 0.5, 2.28),
        (df.initializers.he_uniform, (2 / 300) ** 0.5, 3**0.5),
        ("lecun_normal", (1 / 300) ** 0.5, 2.28),
        (df.variance_scaling_initializer(3, "fan_out", "untruncated_normal"), (3 / 600) ** 0.5, 6),
        (df.random_normal_initializer(stddev=2), 2, 6),
        (df.truncated_normal_initializer(stddev=2), 2 * 0.88, 2.28),
        (df.random_uniform_initializer(-3, 3), 3**0.5, 3**0.5),
    ],
)
def test_an_initialiser_has_its_spread(initializer, deviation, limit, run):
    df.set_random_seed(0)
    values = run(df.get_variable("w", [2, 3, 50, 100], initializer=initializer))
    assert values.std() == pytest.approx(deviation, rel=0.02)
    assert np.abs(values).max() <= limit * deviation * 1.0001


@pytest.mark.parametrize("shape", [(3, 5), (2, 4, 3)])
def test_orthogonal_values(shape, run):
    draw = df.orthogonal_initializer(2.0)
    a, b = (x.reshape(-1, shape[-1]) for x in run([draw(shape), draw(shape)]))
    np.testing.assert_allclose(a @ a.T if len(shape) == 2 else a.T @ a, 4 * np.eye(3), atol=1e-5)
    assert not np.allclose(a, b)


def test_a_variables_methods(local_session):
    v = df.Variable(np.zeros((3, 2), np.float32))
    with local_session(devices=[df.LogicalDevice("CPU", driver="numpy")]) as session:
        given = np.ones((3, 2), np.float32)
        v.load(given)
        given[:] = 9
        session.run(v.scatter_add(df.IndexedSlices(df.ones([2, 2]), df.constant([2, 2]))))
        session.run(v.scatter_nd_update([[0, 1]], [5.0]))
        session.run(v[1].assign([7.0, 8.0]))
        with pytest.raises(ValueError, match="Cannot set 'Variable'"):
            v.load([1, 2])
        assert v.eval().tolist() == [[1, 5], [7, 8], [3, 3]]
