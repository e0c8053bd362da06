"""Episodes with many queries: how they are drawn, scored and bounded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from sklearn import metrics

from simid_jax import InputError, devices
from simid_jax.data import Table
from simid_jax.data.query_sets import QuerySetPool
from simid_jax.evaluation import evaluate_few_shot, few_shot
from simid_jax.evaluation.embedding import LazyRows
from simid_jax.evaluation.few_shot import FewShotTest
from simid_jax.evaluation.gathering import episode_blocks
from simid_jax.models import L2, EpisodeScorer
from simid_jax.options import EvaluationOptions

pytestmark = pytest.mark.usefixtures("strict_dtypes")

PERSON = np.arange(8).repeat(30)
# Tests share these, and so their compiled programs.
SHAPE = {"shots": 2, "ways": 3, "queries_each": 4, "episodes": 200}


def points(seed=0, noise=1.2):
    centres = np.random.default_rng(99).standard_normal((8, 8))
    own = np.random.default_rng(seed).standard_normal((240, 8))
    return (centres[PERSON] + noise * own).astype(np.float32)


def drawn(table, shots, ways, queries_each, episodes, **options):
    pool = QuerySetPool.of(table, shots, ways, queries_each, **options)
    (block,) = episode_blocks(pool, shots, shots, pool.ways, episodes, seed=0)
    return block


def assert_uniform(outcomes, kinds):
    counts = np.unique(outcomes, axis=0, return_counts=True)[1]
    assert len(counts) == kinds and scipy.stats.chisquare(counts).pvalue > 1e-3


def test_every_choice_is_uniform_and_no_recording_is_drawn_twice():
    action, person, take = np.indices((2, 4, 5)).reshape(3, -1)
    block = drawn(Table.of(person, action=action), 2, 2, 2, 30_000)
    rows = np.c_[block.support.reshape(-1, 4), block.queries]
    assert (np.diff(np.sort(rows)) > 0).all() and not np.ptp(action[rows], axis=1).any()
    assert (person[block.support] == block.person[..., None]).all()
    assert (person[block.queries] == np.take_along_axis(block.person, block.label, 1)).all()
    assert_uniform(np.c_[action[rows[:, 0]], block.person], 2 * 4 * 3)
    first_way = np.c_[block.support[:, 0], block.queries[:, block.label[0] == 0]]
    assert_uniform(take[first_way], 5 * 4 * 3 * 2)
    assert_uniform(take[block.support].reshape(-1, 4), (5 * 4) ** 2)


def test_dirichlet_shares_have_its_spread_and_repeat_a_query_only_when_they_must():
    block = drawn(Table.of(PERSON), 2, 4, 10, 3000, strangers=1, dirichlet=2.0)
    counts = (block.label[..., None] == np.arange(5)).sum(1)
    assert (counts[:, 4] == 10).all() and counts.max() > 28
    assert counts[:, :4].mean(0) == pytest.approx(10, abs=0.4)
    assert (counts[:, :4] / 40).var() == pytest.approx(scipy.stats.beta(2, 6).var(), rel=0.07)
    for episode, own in zip(zip(*block[:4], strict=True), counts, strict=True):
        person, support, queries, label = episode
        assert len(set(queries)) == own.clip(max=28).sum() and not set(queries) & set(support.flat)
        assert (np.isin(PERSON[queries], person) == (label < 4)).all()


def test_across_sessions_no_support_is_from_the_session_of_the_queries():
    person, session, action, _ = np.indices((4, 3, 2, 3)).reshape(4, -1)
    kept = ~((person == 0) & (session == 0)) & ~((person == 1) & (session > 0) & (action == 1))
    person, session, action = person[kept], session[kept], action[kept]
    block = drawn(Table.of(person, session=session, action=action), 3, 3, 2, 500)
    asked = block.queries[:, :1, None]
    assert not np.ptp(session[block.queries], axis=1).any()
    assert (session[block.support] != session[asked]).all()
    assert (person[block.support] == block.person[..., None]).all()
    # Person 1 has action 1 only in session 0, so its queries there take support of any action.
    takes_any = ((session == 0) & (action == 1))[asked.ravel()]
    same_action = (action[block.support] == action[asked]).all((1, 2))
    assert same_action[~takes_any].all() and not same_action[takes_any].all()


def test_roles_keep_support_and_queries_on_their_sides():
    is_probe = np.arange(240) % 30 < 4
    block = drawn(Table.of(PERSON).with_roles(~is_probe, is_probe), 2, 3, 4, 200)
    assert is_probe[block.queries].all() and not is_probe[block.support].any()
    assert (np.diff(np.sort(block.queries)) > 0).all()


def test_accuracy_and_auroc_equal_a_plain_loop_also_when_streamed():
    embeddings, shape = points(), SHAPE | {"strangers": 2}
    (result,) = evaluate_few_shot(embeddings, PERSON, static=embeddings, **shape)
    rates, areas, right = [], [], np.zeros(240, int)
    for _, support, queries, label in zip(*drawn(Table.of(PERSON), **shape)[:4], strict=True):
        distances = np.square(embeddings[queries, None] - embeddings[support].mean(1)).sum(-1)
        right[queries] += distances.argmin(1) == label
        rates.append(np.mean(distances.argmin(1) == label, where=label < 3))
        areas.append(metrics.roc_auc_score(label < 3, -distances.min(1)))
    assert [result["accuracy"], result["auroc"]] == pytest.approx(np.mean([rates, areas], axis=1))
    assert result["static_control"] == result["accuracy"] and not result["transductive"]
    assert result["outcomes"].right.tolist() == right.tolist()
    expected = scipy.stats.t.interval(0.95, 199, np.mean(rates), scipy.stats.sem(rates))
    assert result["episodes_ci95"] == pytest.approx(expected)
    streamed = evaluate_few_shot(embeddings, PERSON, static=embeddings, memory_gb=1e-6, **shape)
    np.testing.assert_equal(streamed, [result])

    (blank,) = evaluate_few_shot(0 * embeddings, PERSON, **shape)
    assert [blank["accuracy"], blank["auroc"]] == pytest.approx([1 / 3, 0.5])


@pytest.mark.parametrize("shift", [0, 5])
def test_seldom_drawn_embeddings_are_read_in_place(monkeypatch, shift):
    shape = SHAPE | {"episodes": 30, "scorer": "bd_cspn"}
    expected = evaluate_few_shot(points(), PERSON, **shape)
    shifted = devices.aligned_empty((shift + points().size,))[shift:].reshape(points().shape)
    shifted[:] = points()
    monkeypatch.setattr(few_shot, "_SMALL_BYTES", 0)
    monkeypatch.setattr(LazyRows, "__getitem__", None)  # Nothing may copy them.
    np.testing.assert_equal(evaluate_few_shot(shifted, PERSON, **shape), expected)


def test_one_nan_among_many_ways_is_found():
    class OneNaN(EpisodeScorer):
        def score_episode(self, support, queries, present=None):
            return (queries @ support[:, 0].T).at[333, 57].set(jnp.nan)

    with pytest.raises(InputError, match="NaN"):
        embeddings, person = np.tile(points(), (5, 1)), np.arange(100).repeat(12)
        evaluate_few_shot(embeddings, person, OneNaN, queries_each=10, episodes=4)


def test_the_nearest_prototype_is_found_far_from_the_origin():
    class Plainly(L2):
        """A subclass is scored by its own code."""

    found, plain = (
        evaluate_few_shot(1000 + points(), PERSON, one, **SHAPE) for one in (L2, Plainly)
    )
    assert 0.5 < found[0]["accuracy"] < 0.9
    assert np.mean(found[0]["by_episode"] == plain[0]["by_episode"]) > 0.98


def test_intervals_cover_new_recordings_and_new_episodes():
    def tested(recordings, seed):
        options = EvaluationOptions(**SHAPE | {"shots": (2,)}, episode_seed=seed, strangers=2)
        test = FewShotTest(Table.exact(PERSON), options)
        return test.results(test.answer(LazyRows(points(recordings)), L2()))[0]

    def coverage(results, figure, interval):
        truth = np.mean([one[figure] for one in results])
        return np.mean([one[interval][0] <= truth <= one[interval][1] for one in results])

    fresh = [tested(seed, seed) for seed in range(60)]
    assert coverage(fresh, "accuracy", "ci95") >= 0.9 <= coverage(fresh, "auroc", "auroc_ci95")
    assert coverage(fresh, "accuracy", "episodes_ci95") < 0.85
    assert coverage([tested(0, seed) for seed in range(60)], "accuracy", "episodes_ci95") >= 0.88


class ByPlace(EpisodeScorer):
    """It would always be right if the queries came way by way."""

    is_transductive = True

    def score_episode(self, support, queries, present=None):
        return jnp.eye(len(support)).repeat(len(queries) // len(support), axis=0)


class Broken(EpisodeScorer):
    def __init__(self, turned=False):
        self.turned = turned

    def score_episode(self, support, queries, present=None):
        scores = jnp.log(queries @ support[:, 0].T)
        return scores.T if self.turned else scores


def test_a_users_scorer_is_marked_and_learns_nothing_from_the_order_of_the_queries():
    (result,) = evaluate_few_shot(points(), PERSON, ByPlace, **SHAPE)
    assert result["transductive"] and result["accuracy"] < 0.6


def test_plain_labels_are_taken_exactly():
    labels = np.array(["a", "A", "1", "01", "b", "c", "d", "e"])[PERSON].tolist()
    (result,) = evaluate_few_shot(points(noise=0.01), labels, **SHAPE)
    assert result["accuracy"] == 1 and {one["person"] for one in result["people"]} == set(labels)
    (result,) = evaluate_few_shot(jax.device_put(points()), PERSON - 4, **SHAPE)
    asked = {one["person"]: one["queries"] for one in result["people"]}
    assert asked["-4"] == result["outcomes"].queries[:30].sum() != asked["-1"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"queries_each": 29}, "too many for person 0, who has 30 recordings"),
        ({"ways": 7, "strangers": 2}, "needs 9 people, but only 8"),
        ({"queries_each": None, "dirichlet": 2}, "dirichlet needs queries_each"),
        ({"queries_each": None, "scorer": "tim"}, "TIM is transductive"),
        ({"scorer": "sim"}, "has weights to learn"),
        ({"scorer": "nearest"}, "is not one of"),
        ({"shots": 2.5}, "not a whole number"),
        ({"shots": 0}, "shots=0"),
        ({"scorer": Broken()}, "Broken gave scores that are NaN"),
        ({"scorer": Broken(turned=True)}, r"shape \(3, 12\)"),
    ],
)
def test_what_cannot_be_done_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        evaluate_few_shot(points(), PERSON, **SHAPE | changes)
