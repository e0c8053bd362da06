"""Each scorer against scikit-learn, or against its equations in float64 and in the features."""

import jax
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, RidgeClassifier

from simid_jax.catalogue import scorer_for_test
from simid_jax.evaluation import classify, evaluate_few_shot
from simid_jax.models.episode_scorers import TIM, SimpleShot

pytestmark = pytest.mark.usefixtures("strict_dtypes")

WAYS, SHOTS = 4, 3
LABEL = np.arange(WAYS).repeat(SHOTS)
ONE_HOT = np.eye(WAYS)[LABEL]


def episode(features=48):
    random = np.random.default_rng(0)
    points = random.normal(size=(WAYS, 1, features)) + 2 * random.normal(size=(WAYS, 9, features))
    points = (1 + points).astype(np.float32)
    return points[:, :SHOTS], points[:, SHOTS:].reshape(-1, features)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def means(support):
    return ONE_HOT.T @ support / SHOTS


def distances(points, prototypes):
    return np.square(points[:, None] - prototypes).sum(-1)


def rectified(support, queries):
    queries = queries + support.mean(0) - queries.mean(0)
    points = np.r_[support, queries]
    cosines = unit(points) @ unit(means(support)).T
    weights = np.r_[ONE_HOT, np.eye(WAYS)[cosines[len(support) :].argmax(1)]] * np.exp(cosines)
    return weights.T @ points / weights.sum(0)[:, None]


def laplacian(support, queries):
    unary = distances(queries, rectified(support, queries))
    near = distances(queries, queries).argsort(1)[:, 1:3]
    labels = softmax(-unary, axis=1)
    for _ in range(20):
        labels = softmax(0.7 * labels[near].sum(1) - unary, axis=1)
    return labels


def tim(support, queries):
    prototypes = means(support)
    for _ in range(150):
        known, asked = (softmax(-7.5 * distances(x, prototypes), 1) for x in (support, queries))
        soft = asked**1.1 / np.sqrt((asked**1.1).sum(0))
        soft /= soft.sum(1, keepdims=True)
        sums = totals = 0
        for weight, points, targets, chances in (
            (0.1 / 1.1, support, ONE_HOT, known),
            (len(support) / len(queries), queries, soft, asked),
        ):
            sums += weight * ((targets - chances).T @ points + chances.sum(0)[:, None] * prototypes)
            totals += weight * targets.sum(0)[:, None]
        prototypes = sums / totals
    return softmax(-7.5 * distances(queries, prototypes), 1)


def pt_map(support, queries):
    support, queries = (unit(np.sign(x) * np.sqrt(abs(x))) for x in (support, queries))
    support, queries = (unit(x - x.mean(0)) for x in (support, queries))
    prototypes = means(support)
    for _ in range(21):
        plan = np.exp(-10 * distances(queries, prototypes))
        for _ in range(500):
            plan /= plan.sum(0)
            plan /= plan.sum(1, keepdims=True)
        members = np.r_[ONE_HOT, plan]
        target = members.T @ np.r_[support, queries] / members.sum(0)[:, None]
        prototypes += 0.2 * (target - prototypes)
    return plan


SCORES = {
    "simpleshot": lambda s, q: q @ unit(means(s)).T,
    "bd_cspn": lambda s, q: q @ unit(rectified(s, q)).T,
    "ridge": lambda s, q: (RidgeClassifier().fit(s, LABEL).decision_function(q) + 1) / 2,
}
CHANCES = {
    "matching": lambda s, q: softmax(q @ s.T, axis=1) @ ONE_HOT,
    "logistic": lambda s, q: LogisticRegression(tol=1e-9).fit(s, LABEL).predict_proba(q),
    "laplacian": laplacian,
    "tim": tim,
    "pt_map": pt_map,
}
NAMES = [*SCORES, *CHANCES]


@jax.jit
def scored(scorer, support, queries, present=None):
    return scorer.score_episode(scorer.prepare(support), scorer.prepare(queries), present)


@pytest.mark.parametrize(("name", "features"), [*((name, 48) for name in NAMES), ("tim", 8)])
def test_scores_equal_the_reference_and_only_transductive_ones_see_other_queries(name, features):
    (support, queries), scorer = episode(features), scorer_for_test(name, features)
    found = np.asarray(scored(scorer, support, queries))
    points = (unit(x.reshape(-1, features).astype(float)) for x in (support, queries))
    expected, tolerance = (SCORES | CHANCES)[name](*points), 0.02 if name == "pt_map" else 3e-4
    np.testing.assert_allclose(
        np.exp(found) if name in CHANCES else found, expected, atol=tolerance
    )

    others = np.r_[queries[:1], queries[1:2].repeat(len(queries) - 1, 0)]
    changed = not np.allclose(scored(scorer, support, others)[0], found[0], atol=1e-5)
    assert changed == scorer.is_transductive
    assert np.isfinite(scored(scorer, 0 * support, 0 * queries)).all()


@pytest.mark.parametrize("name", ["matching", "ridge", "logistic"])
def test_padding_changes_no_score_and_is_never_chosen(name):
    (support, queries), scorer = episode(), scorer_for_test(name, 48)
    padded = np.asarray(scored(scorer, np.r_[support, support[:1]], queries, np.arange(5) < 4))
    np.testing.assert_allclose(padded[:, :4], scored(scorer, support, queries), atol=1e-4)
    assert (padded[:, 4] == -np.inf).all()


@pytest.mark.parametrize("name", NAMES)
def test_every_scorer_falls_to_chance_on_noise(name):
    noise, person = np.random.default_rng(0).normal(size=(4000, 8)), np.arange(4).repeat(1000)
    (result,) = evaluate_few_shot(noise, person, name, shots=2, queries_each=3, episodes=500)
    assert result["accuracy"] == pytest.approx(0.25, abs=0.02)


def test_simpleshot_subtracts_its_centre_and_classify_takes_any_scorer():
    support, queries = episode()
    centred = classify(queries, support, SimpleShot(centre=np.ones(48, np.float32)))
    assert (centred == scored(SimpleShot(), support - 1, queries - 1).argmax(1)).all()
    assert (classify(queries, support, TIM()) == scored(TIM(), support, queries).argmax(1)).all()
