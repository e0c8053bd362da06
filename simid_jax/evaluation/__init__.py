"""Scores for any embeddings: few-shot episodes, retrieval, open-set figures and their intervals."""

from simid_jax.evaluation.embedding import Embedder
from simid_jax.evaluation.few_shot import evaluate_few_shot
from simid_jax.evaluation.predictors import classify
from simid_jax.evaluation.results import (
    FewShotResult,
    Outcomes,
    PersonResult,
    RankFigures,
    RetrievalResult,
)
from simid_jax.evaluation.retrieval import evaluate_retrieval

__all__ = [
    "Embedder",
    "FewShotResult",
    "Outcomes",
    "PersonResult",
    "RankFigures",
    "RetrievalResult",
    "classify",
    "evaluate_few_shot",
    "evaluate_retrieval",
]
