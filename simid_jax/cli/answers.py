"""What a command gives back."""

from typing import Any, NamedTuple


class Answer(NamedTuple):
    """The same answer for `--json` and for people."""

    document: Any
    text: str
    failed: bool = False
    """Whether a part of the work could not be done, so that the exit status is 1."""
