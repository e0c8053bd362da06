"""What a source's captures can show, found without training anything."""

from typing import NamedTuple

import numpy as np

from simid_jax.data.confounding import Confounded, confounded
from simid_jax.data.omissions import Omission, omitted
from simid_jax.data.sessions import Tests
from simid_jax.data.table import Table
from simid_jax.errors import InputError
from simid_jax.inputs import Pipeline, Preprocessing
from simid_jax.inputs.equalising import Equalised, Equalising
from simid_jax.inputs.facts import Facts
from simid_jax.inputs.fingerprints import Fingerprint, overlapping_among
from simid_jax.runs.sources import Source


class Audit(NamedTuple):
    """The facts of some captures, and what they mean for a test."""

    table: Table
    """The captures that a run can use. `origin` names their files."""
    facts: list[Facts]
    """One for each row of the table."""
    preprocessing: Preprocessing
    """A run's default. Its `sample_rate` turns the facts' samples into seconds."""
    left_out: list[Omission]
    """The files that a run cannot use."""
    duplicates: dict[str, str]
    """Each file that equals an earlier one, and that one."""
    overlaps: dict[str, str]
    """Each other file that shares packets with an earlier one, and that one."""
    equalised: Equalised | None
    """What a test of all the captures would do, if their facts predict the person."""
    confounded: Confounded | None
    tests: Tests
    """Those that the labels allow, without the duplicates and overlaps."""


def audit(source: Source) -> Audit:
    """Reads every capture once, as a run with default settings would."""
    preprocessing = source.default_preprocessing(keep_phase=False)
    split = source.foreign_split(preprocessing)
    table, usable, facts, fingerprints = split.test, [], [], []
    for found in source.windows(Pipeline(preprocessing, source.reading()), table):
        usable.append(found is not None)
        if found:
            windows, fingerprint = found
            if windows.facts is None:
                raise InputError(f"--dataset={source.name()} does not say how it was captured")
            facts.append(windows.facts)
            fingerprints.append(fingerprint)
    left_out = [*source.unreadable(), *map(Omission._make, split.left_out)]
    left_out += omitted(table[~np.array(usable)], "being too short between gaps")
    if not len(table := table[np.array(usable)]):
        raise InputError(f"{source.name()} has no capture that is long enough between gaps")
    duplicates, overlaps = _repeats(table.origin.tolist(), fingerprints)
    own = ~np.isin(table.origin, [*duplicates, *overlaps])
    equalising = Equalising.of(table[own], [facts[at] for at in np.flatnonzero(own)])
    return Audit(
        table=table,
        facts=facts,
        preprocessing=preprocessing,
        left_out=left_out,
        duplicates=duplicates,
        overlaps=overlaps,
        equalised=equalising.described(preprocessing.sample_rate) if equalising else None,
        confounded=confounded(table[own]),
        tests=Tests.of(table[own]),
    )


def _repeats(
    files: list[str], fingerprints: list[Fingerprint]
) -> tuple[dict[str, str], dict[str, str]]:
    first_with: dict[int, str] = {}
    duplicates, overlaps = {}, {}
    for file, one, earlier in zip(
        files, fingerprints, overlapping_among(fingerprints), strict=True
    ):
        if (first := first_with.setdefault(one.digest, file)) != file:
            duplicates[file] = first
        elif earlier >= 0:
            overlaps[file] = files[earlier]
    return duplicates, overlaps
