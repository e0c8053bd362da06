"""Simulated recordings of four people, each of whom is captured in another way.

From this folder:

    simid train --imports=unequal_captures --dataset=unequal_captures:UnequalCaptures \\
      --set=dataset.fault=rate --set=dataset.content=noise --workdir=runs/noise

`content` is what the recordings show. Only `people` has a person in it. `fault` is what differs
between the people's captures.
"""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np
import scipy.ndimage

from simid_jax.captures import Capture
from simid_jax.captures.channels import Channel
from simid_jax.data import Table
from simid_jax.data.simulator import Simulator
from simid_jax.errors import one_of
from simid_jax.options import DataOptions
from simid_jax.runs import Source

PEOPLE, SUBCARRIERS, NOISE = 4, 15, 0.3
TICKS_A_SECOND, LONGEST_SECONDS = 200, 18
"""Every packet is sent on a tick of this clock."""


@dataclasses.dataclass(frozen=True)
class Setup:
    """How one recording is captured."""

    rate: int = 50
    seconds: float = 4.0
    loss: float = 0.0
    burst: int = 1
    """So many packets are lost together."""
    repeats_lost: bool = False
    """The tool writes the last packet again in place of a lost one."""
    jitter: int = 0
    """In ticks."""
    gaps: int = 0
    receivers: tuple[int, int] = (0, 1)
    overlap: float = 0.0
    """The share of each take that is also in the next."""


RATES, LOSSES = (25, 50, 100, 200), (0.0, 0.2, 0.4, 0.6)
FAULTS: dict[str, Callable[[int, int], Setup]] = {
    "none": lambda person, session: Setup(),
    "rate": lambda person, session: Setup(rate=RATES[person]),
    "rate_by_sitting": lambda person, session: Setup(rate=RATES[(person + session) % PEOPLE]),
    "odd_rates": lambda person, session: Setup(rate=(25, 29, 40, 67)[person]),
    "loss": lambda person, session: Setup(loss=LOSSES[person]),
    "bursts": lambda person, session: Setup(loss=LOSSES[person] / 2, burst=10),
    "repeats": lambda person, session: Setup(loss=LOSSES[person], repeats_lost=True),
    "jitter": lambda person, session: Setup(jitter=person),
    "length": lambda person, session: Setup(seconds=(1.6, 4, 8, 18)[person]),
    "gaps": lambda person, session: Setup(seconds=8, gaps=person),
    "antennas": lambda person, session: Setup(receivers=((0, 1), (0, 2), (1, 2), (0, 1))[person]),
    "overlap": lambda person, session: Setup(overlap=0.5),
}
CONTENTS = {
    "noise": "nothing else",
    "room": "a static channel, and something that sways in the same way whoever is there",
    "drift": "a static channel that is new in each session",
    "stance": "a static channel that is new for each person in each session",
    "shuffled": "simulated people under random labels",
    "people": "simulated people under their own labels",
}


class UnequalCaptures(Source):
    """The same settings always give the same recordings."""

    simulated = True

    def __init__(
        self,
        options: DataOptions,
        fault: str = "rate",
        content: str = "noise",
        sessions: int = 6,
        takes: int = 6,
        seed: int = 0,
    ) -> None:
        super().__init__(options)
        self._setup = FAULTS[one_of("dataset.fault", fault, FAULTS)]
        self._content, self._seed = one_of("dataset.content", content, CONTENTS), seed
        self._labels = list(itertools.product(range(PEOPLE), range(sessions), range(takes)))
        self._made: dict[int, Capture] = {}

    def table(self) -> Table:
        person, session, take = np.transpose(self._labels)
        return Table.of(person, session=session, take=take)

    def capture(self, row: int) -> Capture:
        if row not in self._made:
            self._made[row] = self._recorded(*self._labels[row])
        return self._made[row]

    def _recorded(self, person: int, session: int, take: int) -> Capture:
        setup, random = self._setup(person, session), self._random(0, person, session, take)
        count = round(setup.seconds * TICKS_A_SECOND)
        start = round(take * count * (1 - setup.overlap)) if setup.overlap else 0
        shown = self._shown(person, session, 0 if setup.overlap else take, start + count)[start:]
        ticks = np.arange(0, count, round(TICKS_A_SECOND / setup.rate))
        ticks += random.integers(0, setup.jitter + 1, len(ticks))
        arrived = (random.random(len(ticks)) >= setup.loss).repeat(setup.burst)[: len(ticks)]
        arrived[[0, -1]] = True
        if setup.repeats_lost:
            csi = shown[np.maximum.accumulate(ticks * arrived)]
        else:
            csi = shown[ticks := ticks[arrived]]
        seconds = ticks / TICKS_A_SECOND + 2.0 * (ticks * (setup.gaps + 1) // count)
        channels = tuple(
            Channel("ht20", 0, receiver, 1 + subcarrier)
            for receiver, subcarrier in itertools.product(setup.receivers, range(SUBCARRIERS))
        )
        csi = csi[:, list(setup.receivers)].reshape(len(csi), -1).astype(np.float32)
        return Capture(csi, "array", seconds, name=f"{person}_{session}_{take}", channels=channels)

    def _shown(self, person: int, session: int, take: int, ticks: int) -> np.ndarray:
        """[ticks, 3 antennas, subcarriers]. A longer one begins with a shorter one."""
        random, shape = self._random(1, person, session, take), (3, SUBCARRIERS)
        if self._content in ("shuffled", "people"):
            who = person if self._content == "people" else int(random.integers(PEOPLE))
            simulator = Simulator(length=ticks, sample_rate=TICKS_A_SECOND, seed=self._seed)
            recording = simulator.recording(1, 1 + who, 1, person * 100 + take, 1 + session)
            return recording.reshape(ticks, 3, -1)[..., ::2]
        noise = 20 + NOISE * random.standard_normal((ticks, *shape))
        if self._content == "drift":
            return noise + self._random(2, session).standard_normal(shape)
        if self._content == "stance":
            return noise + self._random(2, person, session).standard_normal(shape)
        if self._content == "room":
            static, depth = 2 * self._random(3).standard_normal((2, *shape))
            sway = self._random(4, person, session, take).standard_normal(ticks)
            sway = scipy.ndimage.gaussian_filter1d(sway, 0.15 * TICKS_A_SECOND, mode="wrap")
            return noise + static + 10 * depth * sway[:, None, None]
        return noise

    def _random(self, *names: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *names])
