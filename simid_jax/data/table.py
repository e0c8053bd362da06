"""Labels of recordings, kept apart from the signals so that splitting reads no signal."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence, Set
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from simid_jax.errors import InputError

GALLERY, PROBE, ELSEWHERE = "gallery", "probe", "elsewhere"
_LABEL_COLUMNS = ("person", "action", "scene", "session", "take", "role")
_COLUMNS = (*_LABEL_COLUMNS, "turn", "origin", "window", "part", "row")
# NumPy's functions that compare two arrays, with their names for the two.
_COMPARING: dict[Any, tuple[str, str]] = {
    np.isin: ("element", "test_elements"),
    np.array_equal: ("a1", "a2"),
    np.setdiff1d: ("ar1", "ar2"),
    np.intersect1d: ("ar1", "ar2"),
}


def canonical(label: object) -> str:
    """One spelling for each label. Case, Unicode form and a whole number's leading zeros go."""
    text = unicodedata.normalize("NFC", unicodedata.normalize("NFD", str(label)).casefold())
    return re.sub(r"(?<!\d)(?<!\d[.,])0+(?=\d)", "", " ".join(text.split()))


class LabelColumn(np.ndarray):
    """A column of labels in their `canonical` spelling, which compares equal to any spelling."""

    @classmethod
    def of(cls, labels: Any) -> Self:
        """From labels of any type and spelling."""
        distinct, codes = np.unique(np.asarray(labels, str), return_inverse=True)
        spelled = np.array([canonical(label) for label in distinct], str)
        return np.asarray(spelled[codes].reshape(np.shape(labels))).view(cls)

    def __contains__(self, label: object) -> bool:
        return bool((self == label).any())

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        plain = _spelled if ufunc in (np.equal, np.not_equal) else np.asarray
        return getattr(ufunc, method)(*map(plain, inputs), **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if names := _COMPARING.get(function):
            options = dict(options)
            sides = [*arguments[:2], *(options.pop(name) for name in names[len(arguments) :])]
            return function(*map(_spelled, sides), *arguments[2:], **options)
        result = super().__array_function__(function, types, arguments, options)
        return LabelColumn.of(result) if function is np.concatenate else result

    def astype(self, *arguments: Any, **options: Any) -> Any:
        """A plain array, since numbers are not labels."""
        return np.asarray(self).astype(*arguments, **options)

    def argsort(self, *arguments: Any, **options: Any) -> Any:
        """A plain array, since positions are not labels."""
        return np.asarray(self).argsort(*arguments, **options)


def _spelled(labels: Any) -> np.ndarray:
    if labels is None or isinstance(labels, LabelColumn):
        return np.asarray(labels)
    return np.asarray(LabelColumn.of(list(labels) if isinstance(labels, Set) else labels))


def _check_spellings(column: str, labels: Any) -> None:
    spellings: dict[str, str] = {}
    for label in np.unique(np.asarray(labels, str)).tolist():
        if (other := spellings.setdefault(canonical(label), label)) != label:
            raise InputError(
                f"the {column} labels {other!r} and {label!r} would be taken for one, since case, "
                "spacing and leading zeros are ignored; spell them alike, or rename one"
            )


def natural_order(labels: Iterable[str]) -> list[str]:
    """The distinct labels, with 2 before 10."""
    return sorted(
        {str(label) for label in labels},
        key=lambda label: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), label), label),
    )


def is_constant(column: np.ndarray) -> bool:
    """Whether all of its labels are the same, as in a column that was never given."""
    column = np.asarray(column)
    return bool((column == column[:1]).all())


def number(*columns: np.ndarray) -> np.ndarray:
    """Numbers each distinct combination of the columns' labels from 0, in natural order."""
    combined: np.ndarray = np.zeros(len(columns[0]), np.int64)
    for column in map(np.asarray, columns):
        if is_constant(column):
            continue
        if column.dtype.kind in "iu":
            codes = _ranks(column)
        else:
            labels, codes = np.unique(column.astype(str), return_inverse=True)
            codes = np.argsort(np.searchsorted(labels, natural_order(labels)))[codes]
        combined = _ranks(combined * (codes.max() + 1) + codes) if combined.any() else codes
    return combined.astype(np.int32)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Each whole number's place among the distinct ones. Small ones need no sorting."""
    if values.min() < 0 or values.max() > 4 * len(values):
        return np.unique(values, return_inverse=True)[1]
    occurs = np.zeros(int(values.max()) + 1, bool)
    occurs[values] = True
    return (occurs.cumsum() - 1)[values]


def rank_within(owner: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    """As `number`, but from 0 again for each owner. Owners are numbers."""
    combined, first = number(owner, *columns), np.full(owner.max(initial=0) + 1, len(owner))
    np.minimum.at(first, owner, combined)
    return combined - first[owner]


def session_ranks(
    person: np.ndarray, session: np.ndarray, order: Sequence[str] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Which of its person's sessions each recording is from, and how many they have.

    `order` lists the sessions, earliest first. Without it, they go by name.
    """
    person = number(person)
    if order:
        place = {name: index for index, name in enumerate(order)}
        session = np.array([place[name] for name in session.tolist()])
    rank, count = rank_within(person, session), np.zeros(person.max() + 1, int)
    np.maximum.at(count, person, rank + 1)
    return rank, count[person]


class EpisodeProtocol(NamedTuple):
    """Which recordings may meet in an episode."""

    same_action: bool
    same_scene: bool
    sessions: Literal["ignored", "same", "different"]
    """Whether a query and its person's support are from the same session or from different ones.

    It is `ignored` where nobody has several.
    """

    @classmethod
    def suited_to(cls, table: "Table") -> Self:
        """An episode is one action. Where everyone has several scenes, it is also one scene.

        A column in which support and queries differ on purpose is left free. Where people have
        several sessions, an episode spans sessions and scenes. It then spans actions too, unless
        people mostly repeat theirs in another session.
        """
        if _anyone_has_several(table.person, table.session):
            return cls(_repeats_actions(table), same_scene=False, sessions="different")
        same_scene = _everyone_has_several(table.person, table.scene)
        return cls(
            same_action=not table.differs_by_role(table.action),
            same_scene=same_scene and not table.differs_by_role(table.scene),
            sessions="ignored",
        )

    def to_json(self) -> dict[str, Any]:
        """As results store it. `EpisodeProtocol(**stored)` is the inverse."""
        return self._asdict()


@dataclasses.dataclass(frozen=True)
class Table:
    """One entry for each recording in every column. Make one with `Table.of`."""

    person: np.ndarray
    action: np.ndarray
    scene: np.ndarray
    session: np.ndarray
    """One sitting or day. People with the same label share its conditions."""
    turn: np.ndarray
    """Recordings meet in an episode only if this is equal. `within_sessions` sets it."""
    take: np.ndarray
    """Orders a person's recordings in time. Where it is empty, their origins do."""
    origin: np.ndarray
    """The file or capture. Windows of one capture share it, and are not independent evidence."""
    window: np.ndarray
    """Its position within the origin."""
    part: np.ndarray
    """Where it starts and stops within its capture, as two fractions. By default, 0 and 1."""
    role: np.ndarray
    """`gallery` for support only, `probe` for queries only, or empty for both.

    `elsewhere` is support only for the test across sessions.
    """
    row: np.ndarray
    """Where the signal is, in the array or data set that the table was made for."""
    fixed_protocol: EpisodeProtocol | None = None
    """Subsets keep it. A `Split` sets it for each side, and `with_protocol` for any other table."""

    @classmethod
    def of(cls, person: Sequence[Any] | np.ndarray, **columns: Sequence[Any] | np.ndarray) -> Self:
        """A table from `person` and any of the other columns.

        Labels compare in their `canonical` spelling, so it refuses two that differ only in that.
        """
        count = len(person)
        for name, column in columns.items():
            if len(column) != count:
                raise InputError(f"{name} has {len(column)} labels, but person has {count}")
        columns["person"] = person

        known = [name for name in _COLUMNS if name != "row"]
        for name in columns.keys() - known:
            raise InputError(f"{name} is not one of a table's columns: {', '.join(known)}")
        for name in ("person", "action", "scene", "session"):
            _check_spellings(name, columns.get(name, []))
        labels: dict[str, Any] = {
            name: LabelColumn.of(columns.get(name, [""] * count)) for name in _LABEL_COLUMNS
        }
        return cls(
            **labels,
            part=np.asarray(columns.get("part", np.tile([0, 1], (count, 1))), float),
            origin=np.asarray(columns.get("origin", np.arange(count)), str),
            window=np.asarray(columns.get("window", np.zeros(count)), int),
            turn=np.asarray(columns.get("turn", np.zeros(count)), int),
            row=np.arange(count),
        )

    @classmethod
    def exact(
        cls, person: Sequence[Any] | np.ndarray, **columns: Sequence[Any] | np.ndarray
    ) -> Self:
        """As `of`, but labels stay as they are: `a` and `A` are two people, as are `1` and `01`."""
        given = {name: np.asarray(own) for name, own in ({"person": person} | columns).items()}
        count = given["person"].size
        for name, column in given.items():
            if column.shape != (count,) or not count:
                raise InputError(
                    f"the {name} labels have shape {column.shape}, not one for each embedding"
                )
            if name not in (*_LABEL_COLUMNS, "origin"):
                raise InputError(f"{name} is not one of: {', '.join(_LABEL_COLUMNS)}, origin")
            if column.dtype.kind not in "iuU":
                given[name] = column.astype(str)
        zeros, row = np.zeros(count, int), np.arange(count)
        usual: dict[str, Any] = dict.fromkeys(_LABEL_COLUMNS, np.full(count, ""))
        usual |= {"origin": row, "window": zeros, "turn": zeros, "row": row}
        usual.update(given)
        return cls(**usual, part=np.broadcast_to([0.0, 1.0], (count, 2)))

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> Self:
        """The rows of several tables that were made for the same signals, with the first's protocol."""
        columns = {name: np.concatenate([getattr(t, name) for t in tables]) for name in _COLUMNS}
        columns |= {name: columns[name].view(LabelColumn) for name in _LABEL_COLUMNS}
        return cls(**columns, fixed_protocol=tables[0].fixed_protocol)

    def __len__(self) -> int:
        return len(self.person)

    def __getitem__(self, index: np.ndarray) -> Self:
        columns: dict[str, Any] = {name: own[index] for name, own in self.columns().items()}
        return dataclasses.replace(self, **columns)

    def columns(self) -> dict[str, np.ndarray]:
        """Every column by its name."""
        return {name: getattr(self, name) for name in _COLUMNS}

    @property
    def people(self) -> list[str]:
        """Everyone, in natural order."""
        distinct = np.unique(np.asarray(self.person))
        return [str(label) for label in distinct[np.argsort(number(distinct))]]

    @property
    def protocol(self) -> EpisodeProtocol:
        """The one that was fixed, or else the one that suits these rows."""
        return self.fixed_protocol or EpisodeProtocol.suited_to(self)

    def with_protocol(self, protocol: EpisodeProtocol | None = None) -> Self:
        """The same recordings with a fixed protocol: by default, the one that suits them."""
        return dataclasses.replace(self, fixed_protocol=protocol or EpisodeProtocol.suited_to(self))

    def with_roles(self, gallery: np.ndarray, probe: np.ndarray) -> Self:
        """The recordings in either mask, with their role. New roles call for a new protocol."""
        role = np.where(gallery, GALLERY, PROBE)
        return dataclasses.replace(self, role=role, fixed_protocol=None)[gallery | probe]

    def in_role(self, role: str) -> Self:
        """The same recordings, all in one role."""
        if (self.role == role).all():
            return self
        return dataclasses.replace(self, role=np.full(len(self), role), fixed_protocol=None)

    def without_roles(self) -> Self:
        """The same recordings, each of which may be support or query."""
        return self.in_role("")

    @property
    def has_sessions(self) -> bool:
        """Whether episodes cross sessions, as they do if anyone was recorded in several."""
        if self.fixed_protocol:
            return self.fixed_protocol.sessions == "different"
        return _anyone_has_several(self.person, self.session)

    def within_sessions(self) -> Self:
        """For episodes in which each person is in one session: all in their first, or their second."""
        if not self.has_sessions:
            return self
        turn = rank_within(number(self.action, self.person), self.scene, self.session)
        blank = LabelColumn.of([""] * len(self))
        same_action = not self.differs_by_role(self.action)
        protocol = EpisodeProtocol(same_action, same_scene=False, sessions="same")
        return dataclasses.replace(
            self, scene=blank, session=blank, turn=turn, fixed_protocol=protocol
        )

    def groups(self) -> np.ndarray:
        """Which recordings may meet in an episode under the `protocol`, as a number for each."""
        protocol = self.protocol
        columns = [self.action] if protocol.same_action else []
        if protocol.same_scene:
            columns.append(self.scene)
        return number(*columns, self.turn)

    def captures(self) -> np.ndarray:
        """A number for each file or capture. Its windows, and the parts that it is cut into, share it."""
        if (np.diff(self.row) > 0).all():
            return number(self.origin)
        _, first, same_signal = np.unique(self.row, return_index=True, return_inverse=True)
        return number(self.origin[first])[same_signal]

    def cells(self) -> np.ndarray:
        """A number for each person within each group."""
        return number(self.groups(), self.person)

    def describe(self, index: np.ndarray) -> str:
        """What these recordings have in common, as in ` of action 3 in scene hall`."""
        shared = {"of action": set(self.action[index]), "in scene": set(self.scene[index])}
        return "".join(
            f" {words} {min(labels)}"
            for words, labels in shared.items()
            if len(labels) == 1 and min(labels) != ""
        )

    def differs_by_role(self, column: np.ndarray) -> bool:
        """Whether support and queries have no label of this column in common."""
        gallery, probe = (np.unique(column[self.role == role]) for role in (GALLERY, PROBE))
        return len(gallery) > 0 and set(gallery).isdisjoint(probe)


def _anyone_has_several(person: np.ndarray, column: np.ndarray) -> bool:
    return not is_constant(column) and bool(rank_within(number(person), column).any())


def _everyone_has_several(person: np.ndarray, column: np.ndarray) -> bool:
    if is_constant(column):
        return False
    person = number(person)
    return bool(np.bincount(person, rank_within(person, column)).all())


def _repeats_actions(table: Table) -> bool:
    """Whether keeping to one action leaves most of those who return a second session."""
    person, cell = number(table.person), number(table.person, table.action)
    returns, repeats = (
        np.bincount(owner, rank_within(owner, table.session))[owner] > 0 for owner in (person, cell)
    )
    # Once for each action of a sitting, so that a table of windows groups as its recordings do.
    once = np.unique(number(cell, table.session), return_index=True)[1]
    return bool(2 * repeats[once].sum() > returns[once].sum())


@dataclasses.dataclass(frozen=True)
class Split:
    """Which recordings train, test and perhaps validate, and that in words.

    It fixes each side's episode protocol, so that recordings left out later cannot change it.
    """

    train: Table
    test: Table
    validation: Table | None = None
    description: str = ""
    ranks_probes: bool = True
    """Whether a test with roles is also scored as retrieval."""
    elsewhere: Table | None = None
    """From other sessions or scenes than the test's: further support for the test across those."""
    left_out: Sequence[tuple[str, str, str]] = ()
    """The file, the person and the reason, for each recording that is on no side for a fault."""
    sessions: Sequence[str] = ()
    """All of them, earliest first. Empty where they go by name."""

    def __post_init__(self) -> None:
        for name in ("train", "test", "validation"):
            if (side := getattr(self, name)) is not None:
                object.__setattr__(self, name, side.with_protocol())
