"""How often the 95% interval of `simid compare` holds the true difference, on made-up embeddings.

python experiments/compare_coverage.py --trials=200

Each trial records the same people afresh, and tests two settings on the same episodes. Where both
are alike the true difference is 0. Otherwise it is taken as the mean over the trials.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from simid_jax.cli.flags import Flags, run
from simid_jax.data import Table
from simid_jax.evaluation import evaluate_few_shot
from simid_jax.evaluation.fine_tuning import evaluate_fine_tuning
from simid_jax.options import Options, option
from simid_jax.report.differences import Answers, difference_interval
from simid_jax.report.tables import markdown, percent

_FEATURES, _EPISODES = 16, 1000


@dataclasses.dataclass(frozen=True)
class Trials(Options):
    trials: int = option("For each row of the table.", 200, least=2)
    seed: int = option("Seeds the embeddings.", 0, least=0)


class Test(NamedTuple):
    """With several sessions it goes across them. Each of a person's sessions drifts."""

    people: int
    sessions: int
    takes: int
    shots: int
    seeds: int = 1
    fine_tuned: bool = False


TESTS = {
    "Across 5 sessions, 4 people": Test(4, 5, 4, shots=1),
    "Across 6 sessions, 4 people, 10 shots": Test(4, 6, 4, shots=10),
    "Across 12 sessions, 8 people": Test(8, 12, 2, shots=3),
    "Across 6 sessions, 3 seeds": Test(4, 6, 4, shots=1, seeds=3),
    "Same session, 3 people, 3 captures each": Test(3, 1, 3, shots=1),
    "Same session, 6 people, 12 captures each": Test(6, 1, 12, shots=5),
    "Same session, 3 seeds": Test(6, 1, 6, shots=1, seeds=3),
    "Fine-tuning, 4 people, 6 captures each": Test(4, 1, 6, shots=2, fine_tuned=True),
}
STRENGTHS = {
    "Both at chance": (0, 0),
    "Equally good": (1, 1),
    "Better": (1, 2),
    "Good against chance": (0, 2),
}
"""How far apart each of the two settings puts people."""


def answers(test: Test, strength: float, random: np.random.Generator) -> Answers:
    """One setting's, on recordings that it sees in its own way."""
    person, session, take = np.indices((test.people, test.sessions, test.takes)).reshape(3, -1)
    capture = np.arange(len(person))
    table = Table.of(person, session=session, take=take, origin=capture)

    def noise(label: np.ndarray) -> np.ndarray:
        return random.normal(size=(label.max() + 1, _FEATURES))[label]

    drift = noise(person * test.sessions + session) if test.sessions > 1 else 0
    recorded = (noise(capture) + 2 * drift) / (5**0.5 if test.sessions > 1 else 1)
    outcomes = []
    for _ in range(test.seeds):
        luck = random.lognormal(sigma=0.1) if test.seeds > 1 else 1
        who = 2.5 * strength * luck * np.eye(_FEATURES)[person]
        embeddings = (who + recorded + 0.2 * noise(capture)).astype(np.float32)
        if test.fine_tuned:
            (result,) = evaluate_fine_tuning(embeddings, table, (), [test.shots], embeddings)
        else:
            (result,) = evaluate_few_shot(embeddings, table, shots=[test.shots], episodes=_EPISODES)
        outcomes.append(result["outcomes"])
    right = np.stack([one.right for one in outcomes])
    return Answers(outcomes[0].queries, right, session if test.sessions > 1 else capture, capture)


def measure(test: Test, strengths: tuple[float, float], trials: int, seed: int) -> list[float]:
    """The true difference, the intervals' mean width, and the shares that hold it and exclude 0."""
    random, differences, intervals = np.random.default_rng(seed), [], []
    for _ in range(trials):
        base, own = (answers(test, strength, random) for strength in strengths)
        assert own.pairs_with(base)
        differences.append((own.right - base.right).mean(0).sum() / own.queries.sum())
        intervals.append(difference_interval(own, base))
    low, high = np.array(intervals).T
    truth = 0.0 if strengths[0] == strengths[1] else np.mean(differences)
    holds, finds = (low <= truth) & (truth <= high), (low > 0) | (high < 0)
    return [truth, np.mean(high - low), holds.mean(), finds.mean()]


def main(arguments: list[str]) -> None:
    flags = Flags(__doc__, Trials)
    flags.parse(arguments)
    options = flags(Trials)
    rows = [["Test", "Settings", "Difference", "Width", "Holds it", "Excludes 0"]]
    for name, test in TESTS.items():
        for settings, strengths in STRENGTHS.items():
            figures = measure(test, strengths, options.trials, options.seed)
            rows.append([name, settings, *map(percent, figures)])
    print(markdown(rows, f"In percent, over {options.trials} trials of made-up embeddings."))


if __name__ == "__main__":
    run(main, "compare_coverage")
