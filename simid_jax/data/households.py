"""A test for too few people to hold any out: train on earlier takes, and ask about later ones."""

import dataclasses

import numpy as np
from jaxtyping import Int

from simid_jax.data.table import GALLERY, PROBE, Split, Table, number
from simid_jax.errors import InputError

FEWEST_PEOPLE_TO_HOLD_OUT = 8
MOST_PARTS = 10
"""That a recording is cut into, where a person has too few to go round."""
_FEWEST_TAKES = 3
_FEWEST_PARTS = 4  # Two to train on, a gap, and a query.


def are_too_few_to_hold_out(table: Table) -> bool:
    """Whether people are too few to hold out, or have nothing to be compared with if they are."""
    is_single = np.median(np.bincount(table.cells())) < 2
    return len(table.people) < FEWEST_PEOPLE_TO_HOLD_OUT or bool(is_single)


def is_household(split: Split) -> bool:
    """Whether a few people are tested within a session, against the recordings that they trained on."""
    is_few = len(split.train.people) < FEWEST_PEOPLE_TO_HOLD_OUT
    return (
        is_few
        and not split.test.has_sessions
        and bool(np.isin(split.train.row, split.test.row).all())
    )


def needs_cutting(table: Table) -> bool:
    """Whether most people, or all of someone's actions, have too few takes to divide."""
    takes = np.bincount(cells := table.cells())
    most = np.zeros(len(table.people), int)
    np.maximum.at(most, number(table.person), takes[cells])
    return bool(np.median(takes) < _FEWEST_TAKES or most.min() < _FEWEST_TAKES)


def later_takes_split(table: Table, windows: Int[np.ndarray, " recordings"]) -> Split:
    """The last third of each person's takes are queries. The rest train, and are their support.

    Of two takes, the first is cut into parts. A single one is cut in time, with a gap before its
    queries. `windows` is how many windows fit into each recording.
    """
    cells = table.within_sessions().cells()
    order = np.argsort(number(cells, table.take, table.origin))
    earlier, later, cut = [], [], 0
    for rows in np.split(order, np.bincount(cells).cumsum()[:-1]):
        parts = min(MOST_PARTS, windows[rows[0]])
        queries = max(1, round(len(rows) / 3))
        if len(rows) >= _FEWEST_TAKES or (len(rows) > 1 and parts < 2):
            earlier.append(table[rows[:-queries]])
            later.append(table[rows[-queries:]])
        elif len(rows) > 1:
            earlier.append(_parts(table[rows[:1]], parts))
            later.append(table[rows[1:]])
        elif parts >= _FEWEST_PARTS:
            pieces, queries = _parts(table[rows], parts), round(0.3 * parts)
            earlier.append(pieces[np.arange(parts - queries - 1)])
            later.append(pieces[np.arange(parts - queries, parts)])
            cut += 1
        else:
            earlier.append(table[rows])
    if not later:
        raise InputError(
            f"each person has one recording, and {table.origin[0]} is too short to split in time; "
            "record more takes, or longer ones"
        )
    train, test = Table.joined(earlier), Table.joined(earlier + later)
    role = np.where(np.arange(len(test)) < len(train), GALLERY, PROBE)
    done = ["later takes"] if cut < len(later) else []
    done += ["the end of each single recording, after a gap"] if cut else []
    description = "held out: " + " and ".join(done)
    return Split(train, dataclasses.replace(test, role=role), None, description, ranks_probes=False)


def cut_where_few(table: Table, windows: Int[np.ndarray, " recordings"]) -> Table:
    """For training: the recordings of anyone with too few takes of an action, in parts."""
    cells = table.cells()
    parts = np.where(np.bincount(cells)[cells] < _FEWEST_TAKES, windows.clip(1, MOST_PARTS), 1)
    cut = [_parts(table[np.array([row])], parts[row]) for row in np.flatnonzero(parts > 1)]
    return Table.joined([table[parts == 1], *cut])


def _parts(one: Table, count: int) -> Table:
    bounds = np.linspace(0, 1, count + 1)
    return dataclasses.replace(
        one[np.zeros(count, int)],
        origin=np.array([f"{one.origin[0]} (part {at + 1} of {count})" for at in range(count)]),
        part=np.c_[bounds[:-1], bounds[1:]],
    )
