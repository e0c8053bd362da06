"""The error that bad input raises, and the wording that its messages share."""

from collections.abc import Collection, Iterable


class InputError(ValueError):
    """A file, flag or argument that cannot be used. The message is one line that names it."""


def one_of(flag: str, value: str, choices: Collection[str]) -> str:
    """Returns `value` as `choices` spell it, or refuses it and lists them."""
    for choice in choices:
        if choice.casefold() == value.casefold():
            return choice
    raise InputError(f"{flag}={value} is not one of: {', '.join(choices)}")


def listing(names: Iterable[object], most: int = 6) -> str:
    """The first few names, and how many more there are."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
