"""What a run measures about strangers, on people whom the measuring model did not learn."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int

from simid_jax.data.table import number
from simid_jax.identification.evidence import Embedded, Space, energy, person_means
from simid_jax.identification.impostors import (
    Limit,
    Pairs,
    Points,
    Tail,
    own_distances,
)
from simid_jax.identification.noise import (
    Noise,
    Residuals,
    Sample,
    Subspace,
    mean_noise,
    passing_noises,
    typical,
)

USUAL_REACH = 1.5
"""A cautious `Calibration.own_reach`, where none was measured."""

_MOST_PAIRS = 2**21
_TAIL_FIELDS = [field.name for field in dataclasses.fields(Tail)]


class Fold(NamedTuple):
    """Recordings in the space of a model, which should not have learned their people."""

    space: Space
    subspace: Subspace | None
    """Of the people whom it learned. None where those are these people, for want of others."""
    recordings: Sequence[Embedded]
    person: Int[np.ndarray, " recordings"]
    group: Int[np.ndarray, " recordings"]
    """People are compared within a group, where they are most alike."""
    session: Int[np.ndarray, " recordings"] | int = 0
    """Numbers from 1, where people have several. They are then compared across sessions."""


class _Group(NamedTuple):
    whole: Sample
    single: Sample
    """One window of each recording."""
    subspace: Subspace | None


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The noise of a window, and impostor distances at three amounts of evidence."""

    noise: Noise
    tails: tuple[Tail, ...]
    """Between people's means, between a window and a mean, and between windows."""
    residuals: Residuals
    own_reach: float
    """Four in five of a person's own windows lie within this many times the expected noise."""
    subspace: Subspace | None
    """The final model's, with a part for each fold's training people, so that it is as rough as
    the one that the tails were measured with."""
    _limits: dict[Any, Limit] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, folds: Sequence[Fold], subspace: Subspace | None = None) -> Self:
        """Pools the folds. Each group needs two people, and some person two recordings."""
        groups = [group for fold in folds for group in _groups(fold)]
        single = typical(np.concatenate([g.whole.single_window_noises() for g in groups]))
        passing = typical(np.concatenate([passing_noises(g.whole.evidence) for g in groups]))
        noise = Noise(single or passing or 0.0, passing)
        drifts = np.concatenate([g.whole.drifts(noise.of(g.whole.evidence)) for g in groups])
        noise = noise._replace(drift=max(0.0, typical(drifts) or 0.0))
        residuals = _residuals(groups, noise) if subspace else Residuals()
        people = len(np.unique(np.concatenate([fold.person for fold in folds])))
        most_rows = int((_MOST_PAIRS / len(groups)) ** 0.5)
        kinds = zip(*(_pairs(g, noise, residuals, most_rows) for g in groups), strict=True)
        tails = tuple(Tail.of(Pairs.joined(kind), people) for kind in kinds)
        own = np.concatenate([_own_distances(group, noise, residuals) for group in groups])
        reach = max(1.0, float(np.quantile(own, 0.8))) if len(own) and noise.single else USUAL_REACH
        return cls(noise, tails, residuals, reach, subspace)

    @property
    def people(self) -> int:
        """How many people it was measured on."""
        return int(self.tails[0].people)

    def limit(self, share: float, usual: float | None = None) -> Limit:
        """The distance that this share of impostor pairs falls below, for any amount of noise."""
        if (share, usual) not in self._limits:
            distances = np.array([tail.predicted(share, usual) for tail in self.tails])
            self._limits[share, usual] = Limit(
                distances, np.array([tail.noise for tail in self.tails])
            )
        return self._limits[share, usual]

    def spread(self, noise: float) -> float:
        """The standard deviation that the low tail of log distances has, at this much noise."""
        low, high = (self.limit(share).at(np.array(noise)) for share in (0.0228, 0.1587))
        return max(float(np.log(high / low)), 0.01)

    def to_tensors(self) -> dict[str, np.ndarray]:
        """Named arrays that `from_tensors` reads."""
        tensors = {"noise": np.array(self.noise, float), "residuals": np.array(self.residuals)}
        tensors["own_reach"] = np.array([self.own_reach])
        for name in _TAIL_FIELDS:
            tensors[f"tails/{name}"] = np.array([getattr(tail, name) for tail in self.tails])
        return tensors | (vars(self.subspace) if self.subspace else {})

    @classmethod
    def from_tensors(cls, tensors: dict[str, np.ndarray]) -> Self:
        """The inverse of `to_tensors`."""
        single, passing, drift = tensors["noise"].tolist()
        tails = zip(*(tensors[f"tails/{name}"] for name in _TAIL_FIELDS), strict=True)
        subspace = None
        if "centres" in tensors:
            subspace = Subspace(tensors["centres"], tensors["directions"])
        return cls(
            noise=Noise(single, None if np.isnan(passing) else passing, drift),
            tails=tuple(Tail(*fields) for fields in tails),
            residuals=Residuals(*tensors["residuals"].tolist()),
            own_reach=tensors["own_reach"].item(),
            subspace=subspace,
        )


def _groups(fold: Fold) -> list[_Group]:
    middles = [len(recording.starts) // 2 for recording in fold.recordings]
    whole = fold.space.evidence(fold.recordings, session=fold.session)
    single = fold.space.evidence(
        [one.part(at, at + 1) for one, at in zip(fold.recordings, middles, strict=True)],
        session=fold.session,
    )
    groups = []
    for members in (fold.group == group for group in np.unique(fold.group)):
        person = number(fold.person[members])
        if person.max():
            samples = Sample(whole[members], person), Sample(single[members], person)
            groups.append(_Group(*samples, fold.subspace))
    return groups


def _residuals(groups: Sequence[_Group], noise: Noise) -> Residuals:
    outside, total, residual, expected = [], [], [], []
    for whole, _, subspace in groups:
        assert subspace
        outside.append(subspace.outside(deviations := whole.deviations()))
        total.append(energy(deviations))
        residual.append(subspace.residual(whole.means()))
        expected.append(whole.mean_noise(noise.of(whole.evidence), noise.drift))
    share = typical(np.concatenate(outside) / (np.concatenate(total) + 1e-30)) or 0.0
    floor = np.median(np.concatenate(residual) - share * np.concatenate(expected))
    return Residuals(max(0.0, float(floor)), share)


def _points(group: _Group, points: np.ndarray, noise: np.ndarray, residuals: Residuals) -> Points:
    residual = group.subspace.residual(points) if group.subspace else noise
    return Points(points, noise, residuals.excess(residual, noise))


def _own_distances(group: _Group, noise: Noise, residuals: Residuals) -> np.ndarray:
    """From a window to the mean of its person's other recordings, over the noise of the two."""
    (whole, person), single = group.whole, group.single.evidence
    rest = _points(group, *group.whole.others(noise.of(whole), noise.drift), residuals)
    own = _points(group, single.points, noise.of(single), residuals)
    return own_distances(own, rest)[np.bincount(person)[person] > 1]


def _pairs(group: _Group, noise: Noise, residuals: Residuals, most: int) -> list[Pairs]:
    (whole, person), single, sitting = group.whole, group.single.evidence, group.whole.sitting

    def side(
        points: np.ndarray, expected: np.ndarray, like: np.ndarray
    ) -> tuple[Points, np.ndarray]:
        """`like` has a recording for each point, which gives its person and session."""
        rows = np.random.default_rng(0).permutation(len(points))[: max(most, 2)]
        return _points(group, points[rows], expected[rows] + noise.drift, residuals), like[rows]

    def compared(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        strangers, apart = (of[ours, None] != of[theirs] for of in (person, whole.session))
        return strangers & apart if (strangers & apart).any() else strangers

    means, expected = person_means(whole.points, sitting), mean_noise(noise.of(whole), sitting)
    people = side(means, expected, np.unique(sitting, return_index=True)[1])
    windows = side(single.points, noise.of(single), np.arange(len(single)))
    return [
        Pairs.between(first, second, compared(ours, theirs))
        for (first, ours), (second, theirs) in (
            (people, people),
            (windows, people),
            (windows, windows),
        )
    ]
