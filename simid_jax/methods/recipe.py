"""How a method is trained. Each method's file holds its own recipes."""

import dataclasses
from typing import Any, Literal, NamedTuple

from simid_jax.models.bounds import TINY, bounded

_LARGEST_COUNT = 2**31 - 2**24  # Steps and seeds are int32 on the device.


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The size and kind of a training batch. Each method reads the fields that it has."""

    shots: int = bounded(4, least=1)
    ways: int | None = bounded(None, least=2)
    """None for everyone in a group."""
    queries: int = bounded(128, least=1, most=2**16)
    batch_size: int = bounded(128, least=4, most=2**16)
    as_published: bool = False
    """Draws batches as the authors do, with no augmentation."""
    distinct_queries: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """Every choice that training makes. The defaults are plain Adam, as the papers use it."""

    name: str = ""
    """Its key among the method's recipes."""
    steps: int = bounded(least=1, most=_LARGEST_COUNT)
    steps_grow_with_data: bool = False
    """Takes `steps` for every `recordings_for_steps`, up to 40,000, unless the user set them."""
    recordings_for_steps: int = bounded(4000, least=1)
    learning_rate: float = bounded(least=TINY, most=10**30)
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    one_cycle: bool = False
    """Warm-up, then cosine decay."""
    warmup_share: float = bounded(0.1, least=0, most=0.99)
    decay_every: int | None = bounded(None, least=1)
    """Without `one_cycle`, multiplies the rate by `decay_factor` this often, down to 1e-6."""
    decay_factor: float = bounded(0.8, least=TINY, most=1)
    weight_decay: float = bounded(0.0, least=0)
    scorer_l2: float = bounded(0.0, least=0)
    clip_norm: float | None = bounded(None, least=TINY)
    """For the encoder and the scorer, each alone."""
    sums_queries: bool = False
    never_zeroes_gradients: bool = False
    validate_every: int | None = bounded(None, least=1)
    """If set, the checkpoint with the best validation Rank-1 is kept in place of the last."""
    full_rate: bool = True
    """Whether the network runs at the sampling rate, and not at the decimated rate."""
    unit_gain: bool = False
    """Whether the input pipeline, by default, takes the receiver's gain out of each window."""
    scorer_starts_as_distance: bool = False
    precision: Literal["float32", "bfloat16"] = "float32"
    seed: int = bounded(0, least=0, most=_LARGEST_COUNT)
    calibration_folds: int = bounded(0, least=0, most=20)
    init_from: str | None = None

    def __post_init__(self) -> None:
        if self.calibration_folds == 1:
            raise ValueError("--calibration_folds must be 0, or 2 or more")


class Defaults(NamedTuple):
    """One of a method's recipes, with the encoder and the scorer that it takes unless told."""

    recipe: Recipe
    encoder: str | type
    scorer: str | type = "l2"


def fast_recipe(*, steps: int, learning_rate: float, **changes: Any) -> Recipe:
    """Ours: AdamW, warm-up and cosine decay, at the decimated rate, and calibrated afterwards."""
    shared = Recipe(
        steps=steps,
        steps_grow_with_data=True,
        learning_rate=learning_rate,
        one_cycle=True,
        weight_decay=0.05,
        full_rate=False,
        unit_gain=True,
        scorer_starts_as_distance=True,
        calibration_folds=2,
    )
    return dataclasses.replace(shared, **changes)


def usual_recipes(
    encoder: str, scorer: str, *, published: Recipe, fast: Recipe
) -> dict[str, Defaults]:
    """For a method whose `paper` and `released` agree, and whose parts are the same under `fast`."""
    recipes = {"fast": fast, "paper": published, "released": published}
    return {name: Defaults(recipe, encoder, scorer) for name, recipe in recipes.items()}
