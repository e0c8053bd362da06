"""A run's `results.json`."""

from typing import NotRequired, TypedDict

from simid_jax.evaluation.results import FewShotResult, RetrievalResult
from simid_jax.identification.open_set import OpenSet


class Scores(TypedDict):
    """What a test measured. Rates are fractions."""

    few_shot: list[FewShotResult]
    retrieval: NotRequired[RetrievalResult]
    open_set: NotRequired[OpenSet]


class Results(Scores):
    """The scores, and what was tested."""

    dataset: str
    simulated: bool
    trained_on_simulated: bool
    split: str
    crossed: dict[str, str]
    method: str
    encoder: str
    scorer: str
    recipe: str
    steps: int
    test_in_training_mode: bool
    test_recordings: int
    test_people: list[str]
    people_seen_in_training: list[str] | None
    gallery_seen_in_training: int
    test_data: str
    """A hash of the test's recordings and labels."""
    test_options: dict[str, object]
    """The evaluation options, which with that data decide the episodes."""
