"""What the main programs would launch on an H100, and an estimate of their time. It needs no GPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import h100
from benchmarks.steps import DEFAULT, EMBEDDED_WINDOWS, PAPER, PLAIN_STEM, STACKED_RUNS, TABLE, Case
from simid_jax import catalogue, devices
from simid_jax.data.query_sets import EpisodeRows
from simid_jax.evaluation.embedding import flattened, for_evaluation
from simid_jax.evaluation.gathering import score_on_a_device
from simid_jax.models import Snapshot
from simid_jax.models.tuned.platforms import AS_PRODUCTS, GROUPED
from simid_jax.report.tables import markdown
from simid_jax.training.draws import STEPS_IN_A_DRAW
from simid_jax.training.stack import stacked_steps
from simid_jax.training.step import Numbers, Step

_ZERO = np.int32(0)


class Estimate(NamedTuple):
    """For one step of one run, or one batch of windows or episodes."""

    launches: float
    bytes: float
    seconds: float


def _launches(program: Callable[..., Any], *arguments: Any, **jit_options: Any) -> Estimate:
    options = devices.compiler_options("gpu")
    found = h100.launches(h100.compiled(program, *arguments, options=options, **jit_options))
    return Estimate(len(found), sum(one.bytes for one in found), sum(one.seconds for one in found))


def step(case: Case, runs: int = 1, platform: str = "gpu") -> Estimate:
    """The program that training calls, with one turn of its loop, and a step's share of the draw."""
    model, recipe = case.built("bfloat16")
    step = Step(model, recipe, TABLE, None, platform)
    data = jax.eval_shape(step.condensed, jax.ShapeDtypeStruct(case.shape, np.float32))
    state, numbers = step.packed(step.state_of(model)), Numbers.of(recipe)
    mesh, many, draw = h100.mesh(devices.AXIS), step.many, step.draw
    if runs > 1:
        state, numbers = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((runs, *leaf.shape), leaf.dtype), (state, numbers)
        )
        many, draw = stacked_steps(step, mesh), jax.vmap(step.draw, (0, None))
    drawn = jax.eval_shape(draw, numbers.seed, _ZERO)
    own = _launches(many, state, data, drawn, numbers, _ZERO, _ZERO, over=mesh, donate_argnums=0)
    shared = _launches(draw, numbers.seed, _ZERO)
    return Estimate(*((np.array(own) + np.array(shared) / STEPS_IN_A_DRAW) / runs).tolist())


def embedding(case: Case) -> Estimate:
    """In float32, as every evaluation is."""
    model = Snapshot.of(for_evaluation(case.built()[0], "float32", "gpu"))
    windows = jax.ShapeDtypeStruct((EMBEDDED_WINDOWS, *case.shape[1:]), np.float32)
    leaves, embed = flattened(model, "gpu")
    return _launches(embed, leaves, windows)


def episodes(scorer: str, count: int = 2000) -> Estimate:
    """Of 5 ways, 5 shots and 15 queries each, on 12,000 embeddings of 640 features."""
    stored, sizes = jax.ShapeDtypeStruct((12_000, 640), np.float32), ((5,), (5, 5), (75,), (75,))
    rows: list[Any] = [jax.ShapeDtypeStruct((count, *size), np.int32) for size in sizes]
    shared = Snapshot.of(catalogue.scorer_for_test(scorer, 640)), stored
    score = functools.partial(score_on_a_device, at_once=count, has_strangers=False)
    return _launches(score, shared, EpisodeRows(*rows))


WORKS: dict[str, Callable[[], Estimate]] = {
    "`paper` step": functools.partial(step, PAPER),
    "The same arithmetic at full rate": functools.partial(step, PLAIN_STEM),
    "`paper`, for each of 8 stacked runs": functools.partial(step, PAPER, STACKED_RUNS, GROUPED),
    "The same, as matrix products": functools.partial(step, PAPER, STACKED_RUNS, AS_PRODUCTS),
    "The default model's step": functools.partial(step, DEFAULT),
    "The default model's embedding of 128 windows": functools.partial(embedding, DEFAULT),
    **{
        f"2,000 episodes of 75 queries, `{scorer}`": functools.partial(episodes, scorer)
        for scorer in ("l2", "bd_cspn", "tim", "logistic")
    },
}


def as_markdown(estimates: dict[str, Estimate]) -> str:
    rows = [
        (work, f"{one.launches:.0f}", f"{one.bytes / 1e6:,.0f} MB", f"{one.seconds * 1e3:.2f} ms")
        for work, one in estimates.items()
    ]
    return markdown([("Work", "Launches", "Bytes", "Estimate"), *rows])
