"""Puts sessions in the order in which they were recorded, where their names are dates."""

import calendar
import datetime
import itertools
import re
from collections.abc import Iterable, Sequence

from simid_jax.data.table import natural_order
from simid_jax.errors import InputError, listing

_FIELD_ORDERS = {"year_first": "ymd", "month_first": "mdy", "day_first": "dmy"}
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
# As in 11/30, 11-2024, 2024-11 or 30.11.
_PART_OF_A_DATE = re.compile(r"\D*(\d+/\d+|\d+\D\d{4}|\d{4}\D\d+)\D*|\d\d?[-.]\d\d?")
_COUNTS = re.compile(r"(\d|1[0-2])[-.](\d|1[0-2])")  # 1-1, 1-2 and 2-1 are hardly dates.
_YEAR = datetime.timedelta(366)
_LEAP_YEAR = 2000  # Stands in for a missing year, and is the century of a two-digit one.

_Moment = tuple[datetime.date, list[int]]
"""A day, and the numbers that follow it in a name, such as the hour."""


class UnclearOrder(InputError):
    """The sessions' names are dates that can be put in several orders."""


def in_time_order(sessions: Iterable[str], session_order: str | None = None) -> list[str]:
    """The distinct labels, earliest first. Labels that are not dates go by name, with 2 before 10.

    `session_order` is the value of that flag.
    """
    names = natural_order(sessions)
    if session_order == "names" or len(names) < 2:
        return names
    if not session_order and all(map(_COUNTS.fullmatch, names)):
        return names
    weekdays = [_named_in(name, _WEEKDAYS) for name in names]
    if all(weekdays) and not _is_date(names[0]):
        return _by_weekday(names, weekdays)
    readings = {}
    for choice in [session_order] if session_order else _FIELD_ORDERS:
        moments = {name: found for name in names if (found := _moment(name, _FIELD_ORDERS[choice]))}
        if len(moments) == len(names):
            readings[choice] = moments
    if not readings:
        _refuse_some_dates(names, session_order)
        return names
    # 24-11-30 and 24-12-01 are a day apart. Nobody means them to be 29 years apart.
    shortest = min(map(_span, readings.values()))
    orders = {
        choice: sorted(names, key=moments.__getitem__)
        for choice, moments in readings.items()
        if _span(moments) <= shortest + _YEAR
    }
    (choice, order), *others = orders.items()
    for other_choice, other in others:
        if other != order:
            pair = next(pair for pair in zip(order, other, strict=True) if pair[0] != pair[1])
            raise UnclearOrder(
                f"which of the sessions {pair[0]} and {pair[1]} is later depends on how dates are "
                f"written; give --session_order={choice} or --session_order={other_choice}"
            )
    _refuse_a_possible_new_year(order, [readings[choice][name][0] for name in order])
    return order


def in_time_order_if_clear(sessions: Iterable[str], session_order: str | None = None) -> list[str]:
    """As `in_time_order`, but by name where that is unclear. For figures and folds."""
    names = natural_order(sessions)
    try:
        return in_time_order(names, session_order)
    except UnclearOrder:
        return names


def _named_in(label: str, names: str) -> int | None:
    """Which of the names, from 1, a word of the label is or abbreviates."""
    for word in re.findall(r"[^\W\d_]{3,}", label.casefold()):
        for place, name in enumerate(names.split(), start=1):
            if name.startswith(word):
                return place
    return None


def _by_weekday(names: list[str], weekdays: Sequence[int | None]) -> list[str]:
    """A number in a name may count weeks or the sittings of a day, so it leaves the order open."""
    if len(set(weekdays)) == 1:
        return names
    if len(set(weekdays)) < len(names) or any(re.search(r"\d", name) for name in names):
        raise UnclearOrder(
            f"the sessions {listing(names, 3)} are named by weekday, and not by date; rename them, "
            "or give --test_sessions or --session_order=names"
        )
    return [name for _, name in sorted(zip(weekdays, names, strict=True))]


def _is_date(label: str) -> bool:
    return any(_moment(label, fields) for fields in _FIELD_ORDERS.values())


def _moment(label: str, fields: str) -> _Moment | None:
    """The label as a date whose fields come in this order, if it is one."""
    digits = re.findall(r"\d+", label)
    month = _named_in(label, _MONTHS)
    if not month and digits and len(digits[0]) >= 5:
        digits[:1] = _separated(digits[0], fields)
    # Before a date there may be a number, as in `day3_11-30-2024`.
    year_at = next((at for at, number in enumerate(digits) if len(number) == 4), 0)
    fields = fields.replace("m", "") if month else fields
    digits = digits[max(0, year_at - fields.index("y")) :]
    if len(digits) < len(fields):
        fields = fields.replace("d" if any(len(number) == 4 for number in digits) else "y", "")
        if not (month or _PART_OF_A_DATE.fullmatch(label)):
            return None
    found = dict(zip(fields, map(int, digits), strict=False))
    year = found.get("y", _LEAP_YEAR)
    if not (10 <= year < 100 or 1990 <= year < 2100) or not (month := month or found.get("m")):
        return None
    year += _LEAP_YEAR if year < 100 else 0
    if month > 12 or not 1 <= (day := found.get("d", 1)) <= calendar.monthrange(year, month)[1]:
        return None
    return datetime.date(year, month, day), _time_of_day(label, digits[len(fields) :])


def _separated(digits: str, fields: str) -> list[str]:
    """The three numbers of `20241130` or `241130`. A label has lost its leading zero."""
    digits = digits.zfill(6 if len(digits) <= 6 else 8)
    widths = [(2 if len(digits) == 6 else 4) if field == "y" else 2 for field in fields]
    bounds = itertools.pairwise([0, *itertools.accumulate(widths), len(digits)])
    return [digits[start:stop] for start, stop in bounds if start < stop]


def _time_of_day(label: str, digits: Sequence[str]) -> list[int]:
    numbers = list(map(int, digits))
    if half := re.search(r"(?<![a-z])([ap])m(?![a-z])", label.casefold()):
        hour = numbers[0] % 12 if numbers and numbers[0] <= 12 else 0
        return [hour + (12 if half[1] == "p" else 0), *numbers[1:]]
    return numbers


def _span(moments: dict[str, _Moment]) -> datetime.timedelta:
    days = [day for day, _ in moments.values()]
    return max(days) - min(days)


def _refuse_some_dates(names: Sequence[str], session_order: str | None) -> None:
    """Where no one way of writing dates fits every name, though it was asked for or each is a date."""
    if session_order:
        odd = [name for name in names if not _moment(name, _FIELD_ORDERS[session_order])]
        raise InputError(f"--session_order={session_order} does not fit the session {odd[0]}")
    dated = [name for name in names if re.search(r"(19|20)\d\d", name)]
    if len(dated) > 1 and all(map(_is_date, dated)):
        raise UnclearOrder(
            f"the sessions {listing(names, 4)} are not all dates of one form; rename them, or "
            "give --test_sessions or --session_order=names"
        )


def _refuse_a_possible_new_year(order: Sequence[str], days: Sequence[datetime.date]) -> None:
    """Without a year, 1/5 may well come after 11/30."""
    gaps = [later - earlier for earlier, later in itertools.pairwise(days)]
    if days[-1].year == _LEAP_YEAR and max(gaps) > _YEAR - (days[-1] - days[0]):
        at = gaps.index(max(gaps))
        raise UnclearOrder(
            f"the sessions {order[at]} and {order[at + 1]} have no year, so either may be the later "
            "one; add the year to their names, or give --test_sessions or --session_order=names"
        )
