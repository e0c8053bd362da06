"""A small multipath simulator. Its data exercises the pipeline and says nothing about real people.

The channel is H(f, t) = sum over paths of a exp(-2 pi i f d(t) / c). The paths are the direct one,
reflections from a room's fixed scatterers, and reflections from five moving body parts.
"""

import dataclasses
import itertools

import numpy as np
from jaxtyping import Float

from simid_jax.data.table import Table

_LIGHT_SPEED, _CARRIER_HZ, _BANDWIDTH_HZ = 299_792_458.0, 5.64e9, 40e6
_ANTENNAS, _SUBCARRIERS, _SCATTERERS = 3, 30, 12
# XRF55's layout: a transmitter and three receivers at the corners of a 3.1 m square.
_CORNERS = np.array([[-1, -1, 0], [1, 1, 0], [1, -1, 0], [-1, 1, 0]]) * 1.55 + [0, 0, 1.2]
# Torso, hands and knees of a person 1 m tall, and how strongly each reflects and how far it swings.
_BODY = np.array([[0, 0, 0.65], [-0.2, 0, 0.55], [0.2, 0, 0.55], [-0.08, 0, 0.28], [0.08, 0, 0.28]])
_REFLECTIVITY = np.array([0.5, 0.2, 0.2, 0.15, 0.15])
_REACH = np.array([0.015, 0.05, 0.05, 0.03, 0.03])[:, None]
_ROOM, _PERSON, _ACTION, _HABIT, _TAKE, _SESSION, _STANCE = range(7)


@dataclasses.dataclass(frozen=True)
class Simulator:
    """People who repeat actions in rooms. The same fields always give the same recordings."""

    people: int = 24
    actions: int = 4
    takes: int = 12
    scenes: int = 1
    receivers: int = 1
    length: int = 200
    sample_rate: float = 50.0
    stance_jitter: float = 0.012
    """Metres by which a person's position differs from take to take."""
    noise: float = 0.05
    seed: int = 0
    sessions: int = 1
    """Each has all the takes. From the second on, the room and where people stand have drifted."""
    drift: float = 0.02
    """Metres by which scatterers and people's positions differ between sessions."""

    @property
    def channels(self) -> int:
        """Receivers x antennas x subcarriers."""
        return self.receivers * _ANTENNAS * _SUBCARRIERS

    def labels(self) -> list[tuple[int, ...]]:
        """Scene, person, action and take of every recording, and its session if there are several."""
        counts = [self.scenes, self.people, self.actions, self.takes]
        counts += [self.sessions] if self.sessions > 1 else []
        return list(itertools.product(*(range(1, count + 1) for count in counts)))

    def table(self) -> Table:
        """The labels of `recordings`."""
        scene, person, action, _, *session = zip(*self.labels(), strict=True)
        origin = ["_".join(map(str, label)) for label in self.labels()]
        dated = {"session": session[0]} if session else {}
        return Table.of(person, action=action, scene=scene, origin=origin, **dated)

    def recordings(self) -> Float[np.ndarray, "recordings time channels"]:
        """Every recording, in the order of `labels`."""
        return np.stack([self.recording(*label) for label in self.labels()])

    def recording(
        self, scene: int, person: int, action: int, take: int, session: int = 1
    ) -> Float[np.ndarray, "time channels"]:
        """Amplitudes, with subcarriers fastest. The same labels always give the same recording."""
        room = self._random(_ROOM, scene)
        chance = self._random(_TAKE, scene, person, action, take + (session - 1) * self.takes)
        scatterers = room.uniform([-3, -3, 0], [3, 3, 2.6], (1, _SCATTERERS, 3))
        parts, reflectivity = self._body(person, action, chance)
        if session > 1:
            scatterers += self._random(_SESSION, scene, session).normal(
                0, self.drift, scatterers.shape
            )
            parts[..., :2] += self._random(_STANCE, person, session).normal(0, self.drift, 2)
        midway = (_CORNERS[0] + _CORNERS[1 : 1 + self.receivers])[None] / 2
        static = self._paths(scatterers, room.uniform(0.3, 1.0, _SCATTERERS))
        static += self._paths(midway, np.full(self.receivers, 1 / self.receivers))
        channel = static + self._paths(parts, reflectivity)
        noise = chance.standard_normal((*channel.shape, 2), np.float32).view(np.complex64)[..., 0]
        gain = np.exp(0.03 * chance.standard_normal((self.length, 1)) + 0.05 * chance.normal())
        return (20 * gain * np.abs(channel + self.noise * noise)).astype(np.float32)

    def _random(self, *names: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *names])

    def _body(
        self, person: int, action: int, chance: np.random.Generator
    ) -> tuple[Float[np.ndarray, "time parts 3"], Float[np.ndarray, " parts"]]:
        body, movement = self._random(_PERSON, person), self._random(_ACTION, action)
        height, tempo = body.uniform(1.55, 1.9), body.uniform(0.7, 1.3)
        rest = _BODY * height + body.normal(0, 0.02, _BODY.shape)
        rest[:, :2] += chance.normal(0, self.stance_jitter, 2)
        style = body.uniform(0.5, 1.5, _REACH.shape) * chance.uniform(0.9, 1.1)
        direction = movement.normal(size=_BODY.shape)
        direction += 0.3 * self._random(_HABIT, person, action).normal(size=_BODY.shape)
        hertz = movement.uniform(0.3, 0.7) * tempo * chance.uniform(0.95, 1.05)
        cycles = hertz * np.arange(self.length)[:, None, None] / self.sample_rate + chance.uniform()
        swing = np.sin(2 * np.pi * (cycles + movement.uniform(size=_REACH.shape)))
        reflectivity = _REFLECTIVITY * body.uniform(0.7, 1.3, len(_BODY))
        return rest + _REACH * style * direction * swing, reflectivity

    def _paths(
        self, points: Float[np.ndarray, "time paths 3"], reflectivity: np.ndarray
    ) -> np.ndarray:
        """[time, channels]: the summed reflections from `points`."""
        spacing = np.arange(_ANTENNAS)[:, None] * [_LIGHT_SPEED / _CARRIER_HZ / 2, 0, 0]
        antennas = (_CORNERS[1 : 1 + self.receivers, None] + spacing).reshape(-1, 1, 3)
        distance = np.linalg.norm(points - _CORNERS[0], axis=-1)[:, None]
        distance = distance + np.linalg.norm(points[:, None] - antennas, axis=-1)
        hertz = _CARRIER_HZ + np.linspace(-0.5, 0.5, _SUBCARRIERS) * _BANDWIDTH_HZ
        angle = (-2 * np.pi / _LIGHT_SPEED * distance[..., None] * hertz).astype(np.float32)
        strength = (reflectivity * 3 / distance)[:, :, None].astype(np.float32)
        summed = strength @ np.cos(angle) + 1j * (strength @ np.sin(angle))
        return summed.reshape(len(points), -1)
