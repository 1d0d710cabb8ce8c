import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdqn import priorities
from jaxdqn.observation_stores import PairStore
from jaxdqn.replay import ReplayBuffer, Transition

pytestmark = pytest.mark.usefixtures("strict")
IDS = PairStore(jax.ShapeDtypeStruct((), jnp.int32))
compiled = functools.cache(lambda buffer, method: jax.jit(getattr(buffer, method)))


def filled(buffer, kinds):
    """Step `id` goes from observation `id` to `id + 1000` and pays `id`. `kinds` is (ticks, num_envs)."""
    replay = buffer.init()
    for tick, row in enumerate(np.array(kinds)):
        ids = tick * buffer.num_envs + np.arange(buffer.num_envs, dtype=np.int32)
        flags = (np.isin(row, ("terminated", "both")), np.isin(row, ("truncated", "both")), row == "reset")
        replay = compiled(buffer, "add")(replay, Transition(ids, ids, ids.astype(np.float32), ids + 1000, *flags))
    return replay


def plain(buffer, ticks):
    return filled(buffer, np.full((ticks, buffer.num_envs), "going"))


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(("ticks", "held"), [(1, range(4)), (4, range(4, 16))])
def test_ring_holds_the_newest_and_no_unwritten_row(ticks, held, prioritized):
    buffer = ReplayBuffer(IDS, 12, 4, prioritized=prioritized)
    batch = buffer.sample(plain(buffer, ticks), jax.random.key(0), 1000, 0.9)
    assert set(batch.obs.tolist()) == set(held)
    np.testing.assert_array_equal(batch.next_obs, batch.obs + 1000)


def test_without_replay_a_batch_is_the_newest():
    buffer = ReplayBuffer(IDS, 6, 4)
    assert buffer.newest(plain(buffer, 5), 6, 0.9).obs.tolist() == [19, 18, 17, 16, 15, 14]
    assert buffer.newest(plain(buffer, 1), 6, 0.9).weight.tolist() == [1, 1, 1, 1, 0, 0]


KINDS = st.sampled_from(["going"] * 4 + ["terminated", "truncated", "both", "reset"])


@given(st.lists(st.tuples(KINDS, KINDS), min_size=1, max_size=16), st.sampled_from([1, 3, 7]))
def test_n_step_returns_match_a_plain_python_buffer(kinds, n_step):
    buffer, gamma = ReplayBuffer(IDS, 10, 2, n_step), 0.5
    batch = jax.device_get(compiled(buffer, "gather")(filled(buffer, kinds), jnp.arange(10), gamma))
    for tick in range(len(kinds))[-5:]:
        for env in range(2):
            row = tick % 5 * 2 + env
            assert batch.weight[row] == (kinds[tick][env] != "reset")
            if not batch.weight[row]:
                continue
            reward, discount = 0, 1
            for later in range(tick, min(tick + n_step, len(kinds))):
                kind = kinds[later][env]
                if kind == "reset":
                    break
                last = 2 * later + env
                reward, discount = reward + discount * last, 0 if kind in ("terminated", "both") else discount * gamma
                if kind != "going":
                    break
            found = (batch.obs[row], batch.reward[row], batch.discount[row], batch.next_obs[row])
            assert found == (2 * tick + env, reward, discount, last + 1000)


@pytest.mark.parametrize(("ticks", "length"), [(5, 4), (10, 3), (15, 2), (20, 2)])
def test_windows_shrink_in_a_straight_line_and_then_hold(ticks, length):
    buffer = ReplayBuffer(IDS, 40, 2, n_step=5, shrinking=(2, 30))
    batch = buffer.gather(plain(buffer, ticks), jnp.array([0]), 0.5)
    reward = sum(0.5**step * 2 * step for step in range(length))
    assert (batch.reward[0], batch.discount[0], batch.next_obs[0]) == (reward, 0.5**length, 1000 + 2 * (length - 1))


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(
    ("steps", "ticks", "oldest"),
    [(None, 1, 0), (None, 8, 6), (None, 13, 9), (None, 27, 22), (16, 4, 3), (16, 10, 6), (16, 13, 8)],
)
def test_only_the_newest_share_is_drawn_up_to_the_capacity(prioritized, steps, ticks, oldest):
    buffer = ReplayBuffer(IDS, 10, 2, prioritized=prioritized, share=0.25, share_steps=steps)
    batch = buffer.sample(plain(buffer, ticks), jax.random.key(0), 500, 0.9)
    assert set(batch.obs.tolist()) == set(range(2 * oldest, 2 * ticks))


def test_binary_observations_come_back_whole_from_an_eighth_of_the_bytes():
    obs = np.random.default_rng(0).integers(2, size=(3, 5, 7)).astype(np.float32)
    store = PairStore(obs[0], binary=True)
    data = store.write(store.init(2, 3), jnp.int32(1), obs, 1 - obs)
    where = (3, jnp.ones(3, jnp.int32), jnp.arange(3))
    np.testing.assert_array_equal(store.obs(data, *where), obs)
    np.testing.assert_array_equal(store.next_obs(data, *where), 1 - obs)
    assert data.nbytes == 6 * 2 * 5


def test_draws_follow_their_priorities():
    weights = np.random.default_rng(0).integers(0, 5, 300).astype(np.float32)
    tree = priorities.set_priorities(priorities.empty_tree(300), jnp.arange(300), weights)
    uniforms = jax.random.uniform(jax.random.key(0), (200_000,)).at[:2].set(jnp.array([0, 1 - 2**-24]))
    index, priority = jax.jit(priorities.draw_by_priority)(tree, uniforms)
    counts, expected = np.bincount(index, minlength=300), 200_000 * weights / weights.sum()
    assert not counts[weights == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()
    np.testing.assert_array_equal(priority, weights[index])


def test_importance_weights_and_priorities_by_hand():
    assert priorities.importance_weights(jnp.array([1.0, 4, 16]), 0.5).tolist() == pytest.approx([1, 0.5, 0.25])
    assert priorities.td_priority(jnp.array([-4.0, 0]), 0.5).tolist() == pytest.approx([2, 1e-3])


def test_priorities_do_not_drift_and_a_new_row_gets_the_largest():
    buffer = ReplayBuffer(IDS, 1024, 4, prioritized=True)

    def update(replay, key):
        batch = buffer.sample(replay, key, 8, 0.9)
        return buffer.reprioritize(
            replay, batch, 10 ** jax.random.uniform(key, (8,), minval=-6, maxval=6), 1.0
        ), batch.row

    replay, drawn = jax.lax.scan(update, plain(buffer, 25), jax.random.split(jax.random.key(0), 10_000))
    assert drawn.max() == 99
    assert replay.priorities[0].sum() == pytest.approx(float(replay.priorities[-1].sum()), rel=1e-6)
    zeros = jnp.zeros(4, jnp.int32)
    leaves = buffer.add(replay, Transition(zeros, zeros, zeros, zeros, zeros > 0, zeros > 0)).priorities[-1].ravel()
    assert (leaves[100:104] == leaves.max()).all()
    assert leaves.max() > 9e5


def test_tree_depth_is_logarithmic():
    assert [len(jax.eval_shape(lambda n=n: priorities.empty_tree(n))) for n in (16, 4096, 10**6)] == [1, 3, 5]
