"""Re-identification: rank the gallery for each probe. A tie always counts against the model."""

import numpy as np
from jaxtyping import Bool, Float

from simid_jax.data.table import GALLERY, PROBE, Table, number
from simid_jax.errors import InputError
from simid_jax.evaluation.embedding import check_finite
from simid_jax.evaluation.intervals import bootstrap_weights, central_95
from simid_jax.evaluation.results import RankFigures, RetrievalResult, Verification

RANKS = 10
"""The length of a CMC curve."""
_ROC_POINTS = 100
_MOST_THRESHOLDS = 4096

Scores = Float[np.ndarray, "probes gallery"]
"""Higher is more alike."""
Matches = Bool[np.ndarray, "probes gallery"]
"""Whether the two show one person."""


def ranked_matches(scores: Scores, same: Matches) -> Matches:
    """Each probe's gallery from best to worst, with wrong people first among equals."""
    return np.take_along_axis(same, np.lexsort((same, -scores), axis=1), axis=1)


def average_precision(ranked: Matches) -> Float[np.ndarray, " probes"]:
    """For each probe, the mean precision at the ranks of its matches."""
    precision = ranked.cumsum(1) / np.arange(1, ranked.shape[1] + 1)
    return (precision * ranked).sum(1) / ranked.sum(1)


def published_average_precision(ranked: Matches) -> Float[np.ndarray, " probes"]:
    """Wi-PER81's figure, which is not mAP: it takes the matches' zero-based ranks as match flags."""
    flags = np.arange(ranked.shape[1]) < ranked.sum(1, keepdims=True)
    flags[:, 0] = ~ranked[:, 0]
    # A lone match at the top, for which the formula divides by zero.
    flags[~flags.any(1), 0] = True
    return average_precision(flags)


def cosine_scores(probes: np.ndarray, gallery: np.ndarray, same: Matches) -> Scores:
    """An all-zero signature has no direction, so it comes last for its own person."""
    probes, gallery = probes.astype(np.float64), gallery.astype(np.float64)
    lengths = np.outer(np.linalg.norm(probes, axis=1), np.linalg.norm(gallery, axis=1))
    # Rounded, so that equal signatures tie whatever order the product sums in.
    cosines = np.round(probes @ gallery.T / np.where(lengths > 0, lengths, 1), 12)
    return np.where((lengths == 0) & same, -2.0, cosines)


def _sides(table: Table) -> tuple[np.ndarray, np.ndarray, Matches]:
    probe, gallery = table.role == PROBE, table.role == GALLERY
    same = table.person[probe, None] == table.person[gallery]
    if not same.size or not same.any(1).all() or same.all():
        raise InputError("retrieval needs probes of several people, each with a gallery entry")
    return probe, gallery, same


def _per_probe(ranked: Matches) -> dict[str, np.ndarray]:
    first = ranked.argmax(1)
    return {f"rank{k}": first < k for k in (1, 5, 10)} | {"map": average_precision(ranked)}


def _means(per_probe: dict[str, np.ndarray]) -> RankFigures:
    mean = {name: float(values.mean()) for name, values in per_probe.items()}
    return RankFigures(
        rank1=mean["rank1"], rank5=mean["rank5"], rank10=mean["rank10"], map=mean["map"]
    )


def rank_figures(embeddings: np.ndarray, table: Table) -> RankFigures:
    """Rank-1, 5 and 10 and mAP alone, for validation."""
    probe, gallery, same = _sides(table)
    scores = cosine_scores(embeddings[probe], embeddings[gallery], same)
    return _means(_per_probe(ranked_matches(scores, same)))


def evaluate_retrieval(
    embeddings: Float[np.ndarray, "recordings features"],
    table: Table,
    static: Float[np.ndarray, "recordings channels"] | None = None,
) -> RetrievalResult:
    """CMC, true mAP and verification by cosine similarity, with intervals over people.

    The static control ranks by the Manhattan distance between the rows of `static`.
    """
    embeddings = np.asarray(embeddings)
    check_finite(embeddings)
    probe, gallery, same = _sides(table)
    scores = cosine_scores(embeddings[probe], embeddings[gallery], same)
    ranked, person = ranked_matches(scores, same), number(table.person[probe])
    per_probe, weights = _per_probe(ranked), bootstrap_weights(person.max() + 1)
    results: RetrievalResult = {
        **_means(per_probe),
        "ci95": {
            name: central_95(
                weights @ np.bincount(person, values) / (weights @ np.bincount(person))
            )
            for name, values in per_probe.items()
        },
        "cmc": [float((ranked.argmax(1) <= rank).mean()) for rank in range(RANKS)],
        "verification": _verification(scores, same, person, weights),
        "probes": int(probe.sum()),
        "gallery": int(gallery.sum()),
        "chance": float(same.mean()),
    }
    if static is not None:
        distances = np.stack([np.abs(static[gallery] - row).sum(1) for row in static[probe]])
        results["static_control"] = _means(_per_probe(ranked_matches(-distances, same)))
    return results


def published_map(embeddings: np.ndarray, table: Table) -> float:
    """The mean of `published_average_precision`, to set beside Wi-PER81's tables."""
    probe, gallery, same = _sides(table)
    scores = cosine_scores(embeddings[probe], embeddings[gallery], same)
    return float(published_average_precision(ranked_matches(scores, same)).mean())


def _verification(
    scores: Scores, same: Matches, person: np.ndarray, weights: np.ndarray
) -> Verification:
    """The ROC over all probe-gallery pairs, and the lowest rate that both errors stay within."""
    thresholds = np.unique(scores[same])
    thresholds = thresholds[:: -(-len(thresholds) // _MOST_THRESHOLDS)]

    def accepted(pairs: Matches) -> tuple[np.ndarray, np.ndarray]:
        """For each person: how many pairs reach each threshold, and how many there are."""
        own = [np.sort(scores[person == p][pairs[person == p]]) for p in range(weights.shape[1])]
        counts = np.array([[len(values)] for values in own])
        return counts - np.array([np.searchsorted(values, thresholds) for values in own]), counts

    everyone = np.vstack([np.ones(weights.shape[1]), weights])
    true_accept, false_accept = (
        everyone @ reached / (everyone @ counts) for reached, counts in map(accepted, (same, ~same))
    )
    equal_error = np.maximum(false_accept, 1 - true_accept).min(1)
    shown = np.unique(np.linspace(0, len(thresholds) - 1, _ROC_POINTS).astype(int))[::-1]
    return {
        "equal_error_rate": float(equal_error[0]),
        "ci95": central_95(equal_error[1:]),
        "roc": {
            "false_accept_rate": false_accept[0, shown].tolist(),
            "true_accept_rate": true_accept[0, shown].tolist(),
        },
    }
