import dataclasses

import jax
import numpy as np
import optax
import pytest
from conftest import SMALL
from etils import epath
from flax import nnx
from simid_jax.training.recipes import fit_to_data

from simid_jax import InputError, runs
from simid_jax.data import Table
from simid_jax.deploy.run_folder import weights_of
from simid_jax.methods import ModelConfig, Sampling, build
from simid_jax.methods.siamese_heatmap import pair_loss
from simid_jax.models import SignatureNetwork
from simid_jax.options import EvaluationOptions, RuntimeOptions, TrainOptions
from simid_jax.training import Trainer, choose_recipe, loop
from simid_jax.training.log import read_history
from simid_jax.training.optimisers import optimiser, schedule

EPISODES = {"train_ways": 4, "train_shots": 2, "queries": 8}


@pytest.mark.parametrize(
    "options",
    [
        {"scorer": "sim", "encoder": "se_resnet10", "steps": 100, **EPISODES},
        {"method": "siamese", "batch_size": 32},
        {"method": "relation", "steps": 200, **EPISODES},
        {"method": "widff_id", "encoder": "se_resnet10", "batch_size": 32},
        {"method": "wiai_id", "batch_size": 32},
        {"method": "widual", "batch_size": 32},
        {"method": "cosine_softmax", "encoder": "multi_scale_cnn", "batch_size": 32},
    ],
    ids=lambda options: options.get("method", "prototypical"),
)
def test_every_method_learns_on_simulated_data(small_data, tmp_path, options):
    """An untrained network also beats chance, so the loss must fall too."""
    options = TrainOptions(**{"steps": 50, "calibration_folds": 0} | options)
    results = runs.train(tmp_path, small_data, options, EvaluationOptions(shots=(3,), episodes=500))
    losses = [entry["loss"] for entry in read_history(tmp_path / "log")]
    assert np.mean(losses[-3:]) < 0.75 * losses[0]
    assert results["few_shot"][0]["accuracy"] > 2 * results["few_shot"][0]["chance"]


def test_the_heatmap_method_learns():
    random, person = np.random.default_rng(0), np.arange(3).repeat(6)
    windows = random.random((3, 1, 52), np.float32)[person] + random.random(
        (18, 100, 52), np.float32
    )
    recipe = choose_recipe(TrainOptions(method="siamese_heatmap", steps=300, batch_size=4))
    model = build(ModelConfig("siamese_heatmap", "baseline", 52, people=3))
    model.encoder = SignatureNetwork(
        lambda x, key: x[:, ::8, ::8] - 0.5, (16, 22, 3), 0, rngs=nnx.Rngs(0)
    )
    trainer = Trainer(model, recipe, windows, Table.of(person))
    first, _, last = (trainer.advance(steps) for steps in (10, 270, 20))
    assert last < first / 2


def test_the_best_validation_checkpoint_is_kept(small_data, tmp_path):
    train = small_data.load(small_data.split.train, "training")
    recipe = choose_recipe(TrainOptions(method="wiai_id", steps=6, batch_size=4))
    model = build(ModelConfig("wiai_id", "multi_scale_cnn", 90, people=12, actions=2))
    trainer = Trainer(
        model, dataclasses.replace(recipe, validate_every=2), train.signals, train.table
    )
    seen = []

    def second_is_best(model):
        seen.append(weights_of(model))
        return {"rank1": float(len(seen) == 2), "map": len(seen) / 10}

    kept = loop.train(trainer, epath.Path(tmp_path), RuntimeOptions(), second_is_best)
    assert len(seen) == 3
    np.testing.assert_equal(weights_of(kept), seen[1])


def test_the_default_keeps_up_with_a_static_control_that_is_nearly_perfect(small_data, tmp_path):
    """Here people differ only in their mean, and all that moves is noise of varying strength."""
    random, person = np.random.default_rng(0), SMALL.table().person.astype(int)
    noise = random.normal(size=(len(person), 64, 90)) * np.exp(
        random.normal(0, 0.5, (len(person), 1, 1))
    )
    signals = (
        20
        + 0.9 * random.normal(size=(19, 1, 90))[person]
        + random.normal(size=(len(person), 1, 90))
    )
    data = runs.Data.from_arrays(signals + noise, small_data.split, 50)
    options = TrainOptions(steps=20, calibration_folds=0)
    (result,) = runs.train(tmp_path, data, options, EvaluationOptions(shots=(1,)))["few_shot"]
    assert result["accuracy"] + 0.002 >= result["static_control"] > 0.95


def test_siamese_pairs_share_an_action_and_half_share_a_person(small_data):
    table = small_data.split.train
    sample = build(ModelConfig("siamese", "multi_scale_cnn", 3)).sampler(
        table, Sampling(batch_size=256)
    )
    rows, different = jax.jit(sample)(jax.random.key(0))
    first, second = table[np.asarray(rows[::2])], table[np.asarray(rows[1::2])]
    assert (first.action == second.action).all() and (first.row != second.row).all()
    assert (first.person != second.person).tolist() == different.tolist() and different.sum() == 64


def test_equation_four():
    cosines, same = np.float32([0.9, 0.4, -0.5]), np.array([True, False, False])
    assert pair_loss(cosines, same) == pytest.approx((0.1 + 0.4 + 0) / 3)


def test_the_paper_recipe_and_its_decay_on_cacp():
    plain, cacp = (choose_recipe(TrainOptions("paper"), "xrf55", p) for p in ("cp", "cacp"))
    assert (plain.steps, plain.scorer, plain.sampling.shots, plain.sampling.queries) == (
        20_000,
        "sim",
        4,
        128,
    )
    assert schedule(plain)(19_999) == 0.1
    assert [schedule(cacp)(step) for step in (99, 100, 19_999)] == pytest.approx([0.1, 0.08, 1e-6])


def test_the_released_recipe_never_zeroes_its_gradients():
    params = {"encoder": np.float32([1.0])}
    released, adam = optimiser(choose_recipe(TrainOptions("released"))), optax.adam(0.1)
    ours, theirs, total = released.init(params), adam.init(params), 0
    for gradient in np.float32([[3], [-1], [-4]]):
        total = total + gradient
        update, ours = released.update({"encoder": gradient}, ours, params)
        expected, theirs = adam.update({"encoder": total}, theirs)
        np.testing.assert_allclose(update["encoder"], expected["encoder"], rtol=1e-6)


def test_defaults_are_lowered_aloud_and_requests_are_refused(small_data, caplog):
    def fitted(**flags):
        options = TrainOptions("paper", **flags)
        return fit_to_data(choose_recipe(options), options, small_data.split.train).sampling

    with caplog.at_level("INFO", "simid_jax"):
        assert dataclasses.astuple(fitted())[:3] == (4, None, 24)
    assert "--queries=24" in caplog.text
    with pytest.raises(InputError, match="person 1's 6 recordings of action 1"):
        fitted(train_shots=6)
    with pytest.raises(InputError, match="--queries=25"):
        fitted(queries=25)
