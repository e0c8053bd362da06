"""One file for each method: how it samples a batch, its loss, and how it scores."""

from flax import nnx

from simid_jax.methods.base import Batch, Method, ModelConfig, Sampling
from simid_jax.methods.cosine_softmax import CosineSoftmax
from simid_jax.methods.prototypical import Prototypical
from simid_jax.methods.relation import Relation
from simid_jax.methods.siamese import Siamese
from simid_jax.methods.siamese_heatmap import SiameseHeatmap
from simid_jax.methods.wiai_id import WiAiID
from simid_jax.methods.widff_id import WiDFFID
from simid_jax.methods.widual import WiDual

__all__ = ["METHODS", "Batch", "Method", "ModelConfig", "Sampling", "build"]

METHODS: dict[str, type[Method]] = {
    "prototypical": Prototypical,
    "siamese": Siamese,
    "relation": Relation,
    "widff_id": WiDFFID,
    "wiai_id": WiAiID,
    "widual": WiDual,
    "siamese_heatmap": SiameseHeatmap,
    "cosine_softmax": CosineSoftmax,
}


def build(config: ModelConfig, seed: int = 0) -> Method:
    """A model with fresh weights."""
    return METHODS[config.method](config, nnx.Rngs(seed))
