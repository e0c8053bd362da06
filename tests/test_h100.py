"""Everything compiles for an H100 that is only described, and the main programs stay small."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from accelerator import estimates, h100, needs_compiler
from small_models import ENCODERS, FEATURES, PAIRWISE_SCORERS, encoder_and_batch, random, scorer

from simid_jax import devices
from simid_jax.catalogue import build, model_config
from simid_jax.config.choices import Choices
from simid_jax.config.planning import fit_to_data, plan_training
from simid_jax.data import Table
from simid_jax.methods import Shapes
from simid_jax.models import Decimated, Snapshot, configure
from simid_jax.models.tuned.platforms import GROUPED
from simid_jax.training.stack import stacked_steps
from simid_jax.training.step import Numbers, Step

pytestmark = needs_compiler

# Launches and megabytes, as `experiments/benchmark.py --parts=estimates` gives them.
SIZES = {
    "`paper` step": (195, 1909),
    "The same arithmetic at full rate": (184, 2265),
    "`paper`, for each of 8 stacked runs": (28.4, 1913),
    "The same, as matrix products": (31.9, 2947),
    "The default model's step": (124, 105),
    "The default model's embedding of 128 windows": (76, 313),
    "2,000 episodes of 75 queries, `l2`": (8, 958),
    "2,000 episodes of 75 queries, `bd_cspn`": (23, 2724),
    "2,000 episodes of 75 queries, `tim`": (763, 19079),
    "2,000 episodes of 75 queries, `logistic`": (273, 2596),
}


def test_every_program_of_a_run_a_sweep_an_evaluation_a_gallery_and_an_export(tmp_path):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("h100_programs.py"), tmp_path],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    main = {"_summarise", "draw", "many", "on_a_device", "count_predictions", "rank_block"}
    assert main | {"draw_episodes", "score_episodes"} <= set(json.loads(done.stdout))


@pytest.mark.parametrize("work", estimates.WORKS)
def test_launches_and_bytes_have_not_grown_by_a_tenth(work):
    (launches, megabytes), found = SIZES[work], estimates.WORKS[work]()
    assert 0.5 * launches < found.launches < 1.1 * launches
    assert 0.5 * megabytes < found.bytes / 1e6 < 1.1 * megabytes


# The next test has these two inside a method.
INSIDE_METHODS = "series-resnet10", "picture-baseline_dropout"


@pytest.mark.parametrize("case", [one for one in ENCODERS if one not in INSIDE_METHODS])
def test_every_encoder_under_a_plain_jit(case):
    encoder, x = encoder_and_batch(case, whole="densenet" not in case, batch=6)
    encoder.eval()
    assert h100.launches(h100.compiled(Snapshot.__call__, Snapshot.of(encoder), x))


@pytest.mark.parametrize(
    ("method", "encoder"), [("relation", "resnet10"), ("siamese_heatmap", "baseline")]
)
def test_a_method_that_adds_to_its_encoder_under_a_plain_jit(method, encoder):
    (model := build(model_config(method, encoder, shapes=Shapes(52, 100, people=3)))).eval()
    assert h100.launches(h100.compiled(Snapshot.__call__, Snapshot.of(model), random(6, 100, 52)))


def test_the_gradient_of_a_resnet_on_decimated_samples_under_a_plain_jit():
    encoder, x = encoder_and_batch("series-se_resnet10")
    model, x = Snapshot.of(encoder), Decimated(x, 313, 8)
    gradient = jax.grad(lambda params, x: model.replace(params=params)(x).sum())
    assert h100.launches(h100.compiled(gradient, model.params, x))


@pytest.mark.parametrize("name", PAIRWISE_SCORERS)
def test_every_scorer_under_a_plain_jit(name):
    def scores(snapshot, embeddings):
        own = snapshot.module()
        embeddings = own.prepare(embeddings)
        return own(embeddings[15:], own.prototype(embeddings[:15].reshape(5, 3, -1)))

    (own := scorer(name)).eval()
    assert h100.launches(h100.compiled(scores, Snapshot.of(own), random(22, FEATURES)))


@pytest.mark.parametrize("case", [one for one in ENCODERS if "sensefi" in one or "whofi" in one])
def test_the_gradient_of_every_baseline_in_mixed_precision(case):
    encoder, x = encoder_and_batch(case, whole=True, batch=6)
    configure(encoder, "bfloat16", "gpu")
    model = Snapshot.of(encoder)
    gradient = jax.grad(lambda params, x: model.replace(params=params)(x).astype("f").var())
    assert h100.launches(h100.compiled(gradient, model.params, x))


def test_two_gpus_exchange_data_in_a_divided_step_and_never_in_a_stack():
    """Only the compiled program can show that, since partitioning is what adds collectives."""
    table, zero = Table.of(np.arange(6).repeat(8)), np.int32(0)
    choices = Choices.of(recipe="paper", precision="bfloat16", set={"encoder.widths": "32"})
    config, recipe = fit_to_data(plan_training(choices), table, (40, 60), full_length=313, step=8)
    model, mesh = build(config, recipe), h100.mesh(devices.AXIS, 2)
    step = Step(model, recipe, table, mesh, "gpu")
    data = jax.eval_shape(step.condensed, jax.ShapeDtypeStruct((len(table), 40, 60), np.float32))
    own = (
        step.packed(step.state_of(model)),
        jax.eval_shape(step.draw, zero, zero),
        Numbers.of(recipe),
    )

    def collectives(program, state, *others):
        text = h100.compiled(program, state, data, *others, over=mesh).as_text()
        return set(
            re.findall("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter", text)
        )

    assert "all-reduce" in collectives(step.one, *own, zero)
    stack = stacked_steps(Step(model, recipe, table, None, GROUPED), mesh)
    four_runs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((4, *x.shape), x.dtype), own)
    assert not collectives(stack, *four_runs, zero, zero)
