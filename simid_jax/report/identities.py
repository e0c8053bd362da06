"""A gallery's answers and its check, as text."""

from collections.abc import Mapping, Sequence

import numpy as np

from simid_jax.deploy.gallery import Identification, Visit
from simid_jax.identification.separation import Separation
from simid_jax.report.summary import safeguard_lines
from simid_jax.report.tables import aligned, percent

_UNKNOWN = "(unknown)"


def answers_table(files: Sequence[str], answers: Sequence[Identification]) -> str:
    """A row for each file."""
    rows = [("File", "Person", "Score", "Candidates")]
    for file, answer in zip(files, answers, strict=True):
        if answer.error:
            rows.append((file, "(unusable)", "", ""))
            continue
        ranked = ", ".join(f"{person} ({score:.3g})" for person, score in answer.candidates)
        person = answer.person or ("(mixed)" if answer.mixed else _UNKNOWN)
        rows.append((file, person, f"{answer.score:.3g}", ranked))
    return aligned(rows)


def timelines_table(timelines: Mapping[str, Sequence[Visit]]) -> str:
    """A row for each visit, with its times in seconds."""
    rows = [
        (file, f"{start:.1f}", f"{end:.1f}", person or _UNKNOWN, f"{score:.3g}")
        for file, visits in timelines.items()
        for start, end, person, score in visits
    ]
    return aligned([("File", "From (s)", "To (s)", "Person", "Score"), *rows])


def people_table(check: Separation) -> str:
    """A row for each enrolled person."""
    rows: list[Sequence[object]] = [
        ("Person", "Recordings", "Told apart (%)", "Named (%)", "Taken for")
    ]
    for person, recordings, *shares, taken_for in check.people:
        cells = ["" if share is None else percent(share) for share in shares]
        rows.append((person, recordings, *cells, taken_for or ""))
    return aligned(rows)


def verdict(check: Separation) -> str:
    """A few sentences on whether the gallery is of any use."""
    return " ".join([*safeguard_lines(check.safeguards or {}), _finding(check)])


def _finding(check: Separation) -> str:
    if check.unequal:
        return (
            f"The gallery was not checked, since these facts of its captures would give the person "
            f"away: {', '.join(check.unequal)}. Enrol all of its files in one command, and the check "
            "makes those equal."
        )
    if check.told_apart is None or check.named is None:
        return "To check a gallery takes two people, and a second recording of someone."
    figures = (
        f"With {'whole sessions' if check.across_sessions else 'recordings'} left out in turn, "
        f"{percent(check.told_apart)}% of recordings are nearest to their own "
        f"person (chance {percent(check.chance)}%), and {percent(check.named)}% are named."
    )
    if check.fitted:
        figures += (
            " The model was trained on all of these, so new ones will fare worse: enrol some."
        )
    if "equalised" in (check.safeguards or {}):
        figures += " The gallery keeps the whole recordings, so capture everyone in the same way."
    opening = {
        "good": "People are told apart well, in recordings like these.",
        "weak": "This gallery is weak: more or longer recordings would help.",
        "useless": "This gallery is useless as it stands.",
    }
    return f"{opening[check.verdict]} {figures}"


def uncertainty(rate: float, likely: tuple[float, float]) -> str:
    """How far the share of strangers that is accepted may be from the stated one."""
    low, high = (np.format_float_positional(100 * x, 2, fractional=False, trim="-") for x in likely)
    return (
        f"The threshold aims to accept {100 * rate:g}% of strangers. For the number of people that "
        f"it was set on, the true share is probably between {low}% and {high}%."
    )
