"""The model of who it is, on data that is drawn from it. No encoder takes part."""

import dataclasses

import numpy as np
import pytest

from simid_jax.identification import Calibration, Embedded, Identifier, Space, timeline
from simid_jax.identification.identifier import NOBODY, STRANGER
from simid_jax.identification.impostors import Impostors, Strangers, Trials
from simid_jax.identification.population import Population
from simid_jax.models import L2, Cosine

SPACE, FEATURES = Space(L2()), 96


@dataclasses.dataclass
class World:
    """Each variance is a mean squared length. People differ in fewer directions than noise has."""

    person: float = 1.5
    recording: float = 0.2
    window: float = 0.8
    session: float = 0.0
    directions: int = 8
    seed: int = 0

    def __post_init__(self):
        self.random = np.random.default_rng(self.seed)

    def noise(self, variance, *shape):
        return self.random.normal(0, (variance / FEATURES) ** 0.5, (*shape, FEATURES))

    def centres(self, *shape):
        spread = (self.person / self.directions) ** 0.5 * (np.arange(FEATURES) < self.directions)
        return spread * self.random.normal(size=(*shape, FEATURES))

    def embedded(self, centre, windows=1, movement=0.5):
        rows = centre + self.noise(self.recording) + self.noise(self.window, windows)
        return Embedded(rows.astype(np.float32), np.arange(windows), np.full(windows, movement))

    def evidence(self, centres, takes=1, windows=1, **labels):
        rows = centres.reshape(-1, FEATURES).repeat(takes, 0)
        return SPACE.evidence([self.embedded(one, windows) for one in rows], **labels)

    def calibration(self, people=12, takes=4, windows=2):
        person = np.arange(people).repeat(takes)
        folds = [
            [Population(self.evidence(self.centres(people), takes, windows), person)] for _ in "ab"
        ]
        return Calibration.of(folds, True, np.full(10, 0.5))

    def identifier(self, centres, takes, calibration=None, windows=1, **others):
        enrolled = self.evidence(centres, takes, windows)
        person = np.arange(len(centres)).repeat(len(enrolled) // len(centres))
        return Identifier(SPACE, calibration, enrolled, person, **others)


def test_the_variance_components_are_recovered():
    world, people, sessions, takes = World(session=0.5), 30, 4, 5
    sittings = world.centres(people, 1) + world.noise(world.session, people, sessions)
    session = np.tile(np.arange(sessions).repeat(takes), people) + 1
    evidence = world.evidence(sittings, takes, windows=4, session=session)
    population = Population(evidence, np.arange(people).repeat(sessions * takes))
    assert population.noise == pytest.approx((1.0, 0.8, 0.5), rel=0.05)
    assert len(population.owner) == people


@pytest.mark.parametrize(("takes", "windows"), [(1, 1), (8, 1), (1, 10), (8, 10)])
def test_a_persons_own_distance_is_the_predicted_variance(takes, windows):
    world = World()
    centres = world.centres(60)
    population = world.identifier(centres, takes, world.calibration()).population
    distances, variances = population.compare(world.evidence(centres, windows=windows))
    assert np.mean(distances.diagonal() / variances.diagonal()) == pytest.approx(1, abs=0.08)


def test_modes_are_found_without_labels():
    world, people, modes, takes = World(person=3, directions=FEATURES), 6, 5, 8
    population = world.identifier(world.centres(people, modes), takes).population
    found = population.mode.reshape(people * modes, takes)
    assert (found == found[:, :1]).all() and len(set(found[:, 0])) == people * modes


@pytest.mark.parametrize("gap", [0.1, 1, 30])
def test_many_impostors_give_the_limit_for_any_amount_of_noise(gap):
    random, pairs, takes = np.random.default_rng(0), 2000, 10

    def distances(noise, each):
        """Noncentral chi-square, in 100 dimensions."""
        gaps = gap * random.lognormal(0, 0.8, pairs).repeat(each)
        return noise * random.noncentral_chisquare(100, 100 * gaps / noise) / 100

    trials = Trials(distances(1, takes), np.ones(pairs * takes), np.arange(pairs).repeat(takes))
    measured = Impostors.of([trials], pairs)
    assert measured.spread == pytest.approx(0.02**0.5, rel=0.1)
    for noise, share in [(1, 0.01), (1, 0.2), (0.3, 0.05), (3, 0.05)]:
        limit = Strangers(None, measured, 1).limit(np.array([noise]), share)
        # Gaps far below the impostors' noise are blurred by it, which makes a quieter limit strict.
        least = share / 10 if gap < noise < 1 else share / 4
        assert least < np.mean(distances(noise, 20) < limit) < 1.3 * share


def test_a_limit_does_not_depend_on_the_other_queries():
    strangers = Strangers(World().calibration().impostors, None, 1)
    noises = np.array([0.4, 1.7, 90])
    alone = [strangers.limit(noises[[at]], 0.01)[0] for at in range(3)]
    np.testing.assert_allclose(strangers.limit(noises, 0.01), alone)


def test_faint_queries_are_not_taken_for_the_faintest_person():
    """In another session, movement may barely show. All of its queries then lie near the centre."""
    world = World(person=0.2)
    identifier = world.identifier(world.centres(3), 8)
    queries = world.evidence(world.centres(300))
    faint = dataclasses.replace(queries, points=0.5 * queries.points)
    assert np.mean(identifier.judge(faint, 0.05).named() >= 0) < 0.05


@pytest.mark.parametrize("is_calibrated", [True, False])
@pytest.mark.parametrize(("people", "takes"), [(3, 8), (20, 2), (20, 8)])
def test_strangers_pass_at_about_the_stated_rate(people, takes, is_calibrated):
    accepted = []
    for seed in range(10):
        world = World(seed=seed)
        calibration = world.calibration() if is_calibrated else None
        identifier = world.identifier(world.centres(people), takes, calibration, windows=2)
        queries = [world.evidence(world.centres(60), windows=count) for count in (1, 10)]
        passed = [identifier.judge(q, rate).named() >= 0 for rate in (0.05, 0.3) for q in queries]
        accepted.append(np.mean(passed, axis=1))
    usual, loose = np.mean(accepted, axis=0).reshape(2, 2)
    assert usual.max() < 0.08 and (loose > 3 * usual).all() and loose.max() < 0.4


def test_with_no_person_in_the_data_members_pass_no_more_than_strangers():
    world = World(person=0)
    identifier = world.identifier(world.centres(4), 6, world.calibration())
    assert np.mean(identifier.judge(world.evidence(world.centres(400)), 0.05).named() >= 0) < 0.08


def test_two_people_with_noise_in_few_directions_keep_strangers_out():
    """Such noise varies far more than the prior says, and one pair of people cannot correct that."""
    random = np.random.default_rng(0)
    rows = random.normal(size=(1200, 6)).astype(np.float32)
    evidence = SPACE.each_window(Embedded(rows, np.arange(1200), np.ones(1200)))
    identifier = Identifier(SPACE, None, evidence[:200], np.arange(2).repeat(100))
    assert np.mean(identifier.judge(evidence[200:], 0.05).named() >= 0) < 0.1


def test_enrolling_more_actions_or_takes_keeps_people_named():
    world = World(directions=48)
    centres, calibration = world.centres(5, 8), world.calibration()
    queries, truth = world.evidence(centres[:, 0], 40), np.arange(5).repeat(40)

    def named(actions, takes):
        identifier = world.identifier(centres[:, :actions], takes, calibration)
        return np.mean(identifier.judge(queries, 0.05).named() == truth)

    shares = [named(*amount) for amount in [(1, 2), (1, 8), (2, 8), (8, 8), (8, 30)]]
    assert shares[0] > 0.5 and min(np.diff(shares)) > -0.03 and shares[-1] > 0.9


def test_learned_recordings_do_not_make_queries_look_too_noisy():
    world, quiet = World(), World(recording=0.05, window=0.2)
    centres, learned = world.centres(3), np.tile(np.arange(10) < 7, 3)
    recordings = [
        (quiet if is_learned else world).embedded(centre)
        for centre, is_learned in zip(centres.repeat(10, 0), learned, strict=True)
    ]
    population = Population(SPACE.evidence(recordings, learned), np.arange(3).repeat(10))
    assert population.noise.single == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("takes", "new"), [(3, 1), (6, 2)])
def test_new_recordings_are_no_modes_beside_far_quieter_learned_ones(takes, new):
    world, quiet = World(person=6, directions=FEATURES), World(recording=0.002, window=0.008)
    centres, learned = world.centres(3), np.tile(np.arange(takes) >= new, 3)
    recordings = [
        (quiet if is_learned else world).embedded(centre)
        for centre, is_learned in zip(centres.repeat(takes, 0), learned, strict=True)
    ]
    calibration = quiet.calibration()._replace(is_held_out=False)
    enrolled, person = SPACE.evidence(recordings, learned), np.arange(3).repeat(takes)
    identifier = Identifier(SPACE, calibration, enrolled, person)
    assert len(identifier.population.owner) == 3
    named = identifier.judge(world.evidence(centres, 30), 0.05).named()
    assert np.mean(named == np.arange(3).repeat(30)) > 0.7


def test_a_cosine_recording_is_the_mean_of_its_unit_windows():
    rows = np.float32([[3, 0], [0, 3]])
    evidence = Space(Cosine()).evidence([Embedded(rows, np.arange(2), np.ones(2))])
    np.testing.assert_allclose(evidence.points, [[0.5**1.5] * 2], rtol=1e-5)


def test_stillness_is_nobody_only_where_everyone_moved():
    world = World()
    folds = [[world.identifier(world.centres(8), 4).population]]
    centres = world.centres(2)
    queries = SPACE.evidence([world.embedded(centres[0], movement=m) for m in (0.01, 0.4, np.nan)])

    def nobody(movement):
        calibration = Calibration.of(folds, True, np.array(movement))
        return world.identifier(centres, 4, calibration).judge(queries, 0.05).nobody.tolist()

    assert nobody([0.3, 0.6] * 20) == [True, False, False]
    assert nobody([0.0, 0.6] * 20) == nobody([np.nan] * 40) == [False] * 3


def test_an_enrolled_empty_room_is_nobody_and_takes_no_names():
    world = World(person=6, directions=FEATURES)
    centres = world.centres(6)
    identifier = world.identifier(centres[:4], 4, empty=world.evidence(centres[4], 2))
    named = identifier.judge(world.evidence(centres), 0.05).named()
    assert named.tolist() == [0, 1, 2, 3, NOBODY, STRANGER]


def test_noisy_folds_are_scaled_toward_the_final_model():
    final, calibration = World(), World(recording=0.8, window=3.2).calibration()
    learned = [final.identifier(final.centres(12), 6).population]
    assert calibration.toward(learned).noise.single == pytest.approx(2, rel=0.05)
    quiet = World(recording=0.1, window=0.4).calibration()
    np.testing.assert_equal(quiet.toward(learned), quiet)


def test_a_calibration_survives_its_file():
    calibration = World().calibration()
    np.testing.assert_equal(Calibration.from_tensors(calibration.to_tensors()), calibration)


@pytest.fixture
def visits():
    """An identifier, a recording, and who is in each of its windows."""
    world = World(person=6, recording=0, directions=FEATURES)
    centres, truth = world.centres(5), np.repeat([0, 2, STRANGER, NOBODY, 1], [8, 5, 6, 4, 70])
    windows = [world.embedded(centres[at], movement=0 if at == NOBODY else 0.5) for at in truth]
    windows[40] = world.embedded(centres[2])  # One window that misleads.
    rows, _, movement = map(np.concatenate, zip(*windows, strict=True))
    identifier = world.identifier(centres[:3], 8, world.calibration())
    return identifier, Embedded(rows, np.arange(len(rows)), movement), truth


def test_the_timeline_finds_every_stay_and_ignores_one_odd_window(visits):
    identifier, recording, _ = visits
    stays = timeline.stays(identifier, recording, lambda queries: identifier.judge(queries, 0.05))
    expected = [(0, 8, 0), (8, 13, 2), (13, 19, STRANGER), (19, 23, NOBODY), (23, 93, 1)]
    assert [stay[:3] for stay in stays] == expected and timeline.disagree(stays)
    assert not timeline.disagree(stays[-2:])


def test_run_forward_it_answers_at_the_first_window_of_each_stay(visits):
    identifier, recording, truth = visits
    present = timeline.Present(identifier)
    stays = [present.after(recording.part(slice(at, at + 1))) for at in range(len(truth))]
    named = identifier.judge(SPACE.evidence(stays), 0.05).named()
    assert np.flatnonzero(named != truth).tolist() == [40]
    assert len(stays[7].starts) == 8 and len(stays[-1].starts) <= 64
