"""Labels of recordings, kept apart from the signals so that splitting reads no signal."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from simid_jax.errors import InputError

GALLERY, PROBE = "gallery", "probe"


def canonical(label: object) -> str:
    """One spelling for each label: case is ignored, and numbers compare by value."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", " ".join(str(label).casefold().split()))


def natural_order(labels: Iterable[str]) -> list[str]:
    """The distinct labels, with 2 before 10."""
    return sorted(
        {str(label) for label in labels},
        key=lambda label: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), label), label),
    )


def number(*columns: np.ndarray) -> np.ndarray:
    """Numbers each distinct combination of the columns' labels from 0, in natural order."""
    combined = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        labels, codes = np.unique(column.astype(str), return_inverse=True)
        rank = np.argsort(np.searchsorted(labels, natural_order(labels)))
        combined = np.unique(combined * len(labels) + rank[codes], return_inverse=True)[1]
    return combined.astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Table:
    """One entry for each recording in every column. Make one with `Table.of`."""

    person: np.ndarray
    action: np.ndarray
    scene: np.ndarray
    origin: np.ndarray
    """The file or capture. Windows of one capture share it, and are not independent evidence."""
    window: np.ndarray
    """Its position within the origin."""
    role: np.ndarray
    """`gallery` for support only, `probe` for queries only, or empty for both."""
    row: np.ndarray
    """Where the signal is, in the array or data set that the table was made for."""

    @classmethod
    def of(cls, person: Sequence[Any] | np.ndarray, **columns: Sequence[Any] | np.ndarray) -> Self:
        """A table from `person` and any of the other columns."""
        count = len(person)
        for name, column in columns.items():
            if len(column) != count:
                raise InputError(f"{name} has {len(column)} labels, but person has {count}")
        columns["person"] = person

        def labels(name: str) -> np.ndarray:
            given = np.asarray(columns.pop(name, [""] * count), str)
            distinct, codes = np.unique(given, return_inverse=True)
            return np.array([canonical(label) for label in distinct], str)[codes]

        return cls(
            **{name: labels(name) for name in ("person", "action", "scene", "role")},
            origin=np.asarray(columns.pop("origin", np.arange(count)), str),
            window=np.asarray(columns.pop("window", np.zeros(count)), int),
            row=np.arange(count),
            **{name: np.asarray(column) for name, column in columns.items()},
        )

    def __len__(self) -> int:
        return len(self.person)

    def __getitem__(self, index: np.ndarray) -> Self:
        return type(self)(**{name: column[index] for name, column in vars(self).items()})

    @property
    def people(self) -> list[str]:
        return natural_order(np.unique(self.person))

    def with_roles(self, gallery: np.ndarray, probe: np.ndarray) -> Self:
        """The recordings in either mask, with their role."""
        return dataclasses.replace(self, role=np.where(gallery, GALLERY, PROBE))[gallery | probe]

    def without_roles(self) -> Self:
        return dataclasses.replace(self, role=np.full(len(self), ""))

    def groups(self) -> np.ndarray:
        """Which recordings may meet in an episode, as a number for each.

        An episode is one action. Where every person was recorded in several scenes it is also one
        scene. A column in which support and queries differ on purpose is ignored.
        """
        columns = [] if self._differs_by_role(self.action) else [self.action]
        if not self._differs_by_role(self.scene) and self._everyone_in_several_scenes():
            columns.append(self.scene)
        return number(*columns) if columns else np.zeros(len(self), np.int32)

    def cells(self) -> np.ndarray:
        """A number for each person within each group."""
        return number(self.groups(), self.person)

    def describe(self, index: np.ndarray) -> str:
        """What these recordings have in common, as in ` of action 3 in scene hall`."""
        shared = {"of action": set(self.action[index]), "in scene": set(self.scene[index])}
        return "".join(
            f" {words} {min(labels)}"
            for words, labels in shared.items()
            if len(labels) == 1 and min(labels)
        )

    def _differs_by_role(self, column: np.ndarray) -> bool:
        gallery, probe = set(column[self.role == GALLERY]), set(column[self.role == PROBE])
        return bool(gallery) and not gallery & probe

    def _everyone_in_several_scenes(self) -> bool:
        first = np.unique(number(self.person, self.scene), return_index=True)[1]
        return bool((np.bincount(number(self.person)[first]) > 1).all())


@dataclasses.dataclass(frozen=True)
class Split:
    train: Table
    test: Table
    validation: Table | None = None
    description: str = ""
