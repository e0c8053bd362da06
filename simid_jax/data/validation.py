"""A part of a split's training side to tune on, held out by the same rule as its test."""

import dataclasses
import re

import numpy as np

from simid_jax.data.sessions import holding_out, session_folds
from simid_jax.data.table import Split, Table, natural_order, number, rank_within
from simid_jax.errors import InputError

# The fewest labels that a side needs: an episode takes two people.
_FEWEST = {"person": 2, "action": 1, "scene": 1}
_PLURALS = {"person": "people", "action": "actions", "scene": "scenes"}


def parse_fold(text: str) -> tuple[int, int]:
    """`2/3` is the second of three parts."""
    if not (found := re.fullmatch(r"(\d+)/(\d+)", text.strip())):
        raise InputError(f"--validation_fold={text} is not a part of several, such as 2/3")
    fold, folds = map(int, found.groups())
    if not 1 <= fold <= folds or folds < 2:
        raise InputError(f"--validation_fold={text} is not one of two or more parts")
    return fold, folds


def most_folds(split: Split) -> int:
    """Into how many parts the training side can be divided."""
    train, columns = split.train, _held_out_columns(split)
    if _holds_out_sessions(split):
        return int(rank_within(number(train.person), train.session).max()) + 1
    if columns:
        return min(len(set(getattr(train, name))) // _FEWEST[name] for name in columns)
    return int(np.bincount(train.without_roles().within_sessions().cells()).min())


def validation_split(split: Split, fold: int, folds: int) -> Split:
    """Tests on one of so many parts of the training side, and trains on the rest.

    Where the test has new people, sessions, actions or scenes, so has the part. Otherwise it is some of each
    person's takes, with the others as their support, or else the data set's own validation set.
    """
    train, columns = split.train, _held_out_columns(split)
    if not columns and split.validation and fold == folds:
        return Split(train, split.validation, description="validation: the data set's own")
    if folds > (most := most_folds(split)):
        what = " and ".join(_PLURALS[name] for name in columns) or "takes"
        what = "sessions" if _holds_out_sessions(split) else what
        raise InputError(f"the training side's {what} make {most} folds at most, not {folds}")
    if _holds_out_sessions(split):
        description = f"validation: part {fold} of {folds} of each person's training sessions"
        held = session_folds(train, folds, split.sessions) == fold - 1
        return holding_out(train, held, description)
    if not columns:
        train = train.without_roles()
        held = _take_folds(train, folds) == fold - 1
        description = f"validation: part {fold} of {folds} of the training takes"
        return Split(train[~held], train.with_roles(~held, held), None, description, False)
    masks, parts = [], []
    for name in columns:
        labels = np.array_split(natural_order(column := getattr(train, name)), folds)[fold - 1]
        masks.append(np.isin(column, labels))
        parts.append(f"{_PLURALS[name]} {', '.join(labels)}")
    test = train[np.all(masks, 0)]
    if (split.test.role != "").any() and (test.role == "").all():
        test = _first_capture_as_gallery(test)
    description = "validation: " + "; ".join(parts)
    return dataclasses.replace(
        split,
        train=train[~np.any(masks, 0)],
        test=test,
        description=description,
        elsewhere=train[~masks[0]] if columns == ["scene"] else None,
    )


def _holds_out_sessions(split: Split) -> bool:
    """Whether people are tested on new sessions, and the training side has some to spare."""
    train, test = (set(zip(t.person, t.session, strict=True)) for t in (split.train, split.test))
    returns = not set(split.train.person).isdisjoint(split.test.person)
    return returns and train.isdisjoint(test) and split.train.has_sessions


def _held_out_columns(split: Split) -> list[str]:
    """Those whose test labels are all new, and of which the training side has enough to divide."""
    columns = []
    for name, fewest in _FEWEST.items():
        learned, tested = (set(getattr(side, name)) for side in (split.train, split.test))
        if learned.isdisjoint(tested) and len(learned) >= 2 * fewest:
            columns.append(name)
    return columns


def _take_folds(table: Table, folds: int) -> np.ndarray:
    """A fold for each recording, of each person's takes that follow one another."""
    cells = table.within_sessions().cells()
    rank = np.argsort(np.argsort(number(cells, table.take, table.origin), kind="stable"))
    counts = np.bincount(cells)
    return (rank - (counts.cumsum() - counts)[cells]) * folds // counts[cells]


def _first_capture_as_gallery(table: Table) -> Table:
    cells, capture = table.cells(), number(table.origin)
    first = np.full(cells.max() + 1, len(table))
    np.minimum.at(first, cells, capture)
    return table.with_roles(capture == first[cells], capture != first[cells])
