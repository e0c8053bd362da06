"""A gallery's check of itself, with the safeguards of a run's test."""

import collections
import functools
import os

import numpy as np

from simid_jax.captures import Capture
from simid_jax.data.confounding import confounded
from simid_jax.data.table import Table
from simid_jax.deploy.gallery_file import Roll
from simid_jax.deploy.model import Examined, TrainedModel
from simid_jax.evaluation.safeguards import Safeguards
from simid_jax.identification import Evidence
from simid_jax.identification.separation import PersonCheck, Separation, separation
from simid_jax.inputs import Recording
from simid_jax.inputs.equalising import Equalising, Form
from simid_jax.inputs.facts import Facts
from simid_jax.options import CaptureOptions

_MOST_BYTES_AT_HAND = 2**28


class AtHand:
    """The recordings that one `Gallery` object enrolled, by digest. Its file holds no packets."""

    def __init__(self) -> None:
        self.recordings: dict[int, tuple[Recording, CaptureOptions]] = {}
        self._room = _MOST_BYTES_AT_HAND

    def keep(self, digest: int, recording: Recording, options: CaptureOptions) -> None:
        """Any path, and arrays while there is room."""
        if not isinstance(recording, str | os.PathLike):
            size = (recording.csi if isinstance(recording, Capture) else recording).nbytes
            if size > self._room:
                return
            self._room -= size
        self.recordings[digest] = recording, options

    def embedded(self, model: TrainedModel, roll: Roll, form: Form) -> dict[int, Examined]:
        """By row, each of the roll's recordings that is still as it was and can take that form."""
        rows_read_with = collections.defaultdict(list)
        for row, digest in enumerate(digests := roll.digests.tolist()):
            if digest in self.recordings:
                rows_read_with[self.recordings[digest][1]].append(row)
        found = {}
        for options, rows in rows_read_with.items():
            recordings = [self.recordings[digests[row]][0] for row in rows]
            examined = model.in_form(form).examine(recordings, options, check_learned=True)
            for row, one in zip(rows, examined, strict=True):
                if isinstance(one, Examined) and one.digest == digests[row]:
                    found[row] = one
        return found


def check(model: TrainedModel, roll: Roll, evidence: Evidence, at_hand: AtHand) -> Separation:
    """No two recordings in it share packets, and no fact of their captures predicts the person."""
    safeguards, used = Safeguards(), ~roll.overlaps
    table = Table.of(roll.person, session=roll.session)
    if not used.all():
        safeguards["shared_packets"] = int(roll.overlaps.sum())
    if not table.has_sessions and roll.session.all() and (found := confounded(table)):
        safeguards["confounded"] = found
    unchecked = [PersonCheck(*entry, None, None, None) for entry in roll.counts().items()]
    known = used & np.isfinite(roll.facts).all(1)
    facts = [Facts(*row) for row in roll.facts[known].tolist()]
    if facts and (equalising := Equalising.of(table[known], facts)):
        used[known] = equalising.fitting
        again = at_hand.embedded(model, roll, equalising.forms[0])
        if not again.keys() >= set(rows := np.flatnonzero(used).tolist()):
            nothing = Separation("unknown", None, None, 1 / len(unchecked), False, unchecked)
            return nothing._replace(safeguards=safeguards, unequal=equalising.facts)
        safeguards["equalised"] = equalising.described(model.preprocessing.sample_rate)
        embedded = [again[row].embedded for row in rows]
        evidence = model.space.evidence(embedded, roll.learned[used], roll.session[used])
    else:
        evidence = evidence[used]
    people, person = np.unique(roll.person[used], return_inverse=True)
    make = functools.partial(
        model.identifier, learned=model.knows(roll.names), equalised=safeguards.get("equalised")
    )
    result = separation(make, evidence, person, [roll.names[at] for at in people])
    checked = {one.person: one for one in result.people}
    everyone = [
        checked.get(one.person, one)._replace(recordings=one.recordings) for one in unchecked
    ]
    return result._replace(people=everyone, safeguards=safeguards)
