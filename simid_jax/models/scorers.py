"""Scorers: how alike a query is to each person's support set. Higher is more alike.

In evaluation mode none of them builds a queries x ways x features array.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .layers.basic import Dense, replicated, unit_length
from .layers.normalisation import BatchNorm

Present = Bool[Array, " ways"] | None
"""Which ways are people and not padding. None says that all are."""

_MOST_DIFFERENCES = 2**19


def _dot(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b.T, precision=jax.lax.Precision.HIGHEST)


def _squared_differences(
    queries: Array, prototypes: Array
) -> Float[Array, "queries ways features"]:
    return jnp.square(prototypes[None] - queries[:, None])


def squared_distances(
    queries: Float[Array, "queries features"],
    prototypes: Float[Array, "ways features"],
    weights: Float[Array, "#queries features"],
) -> Float[Array, "queries ways"]:
    """sum_f w_f (q_f - p_f)^2 as matrix products, centred so that cancellation costs little."""
    centre = jax.lax.stop_gradient(prototypes.mean(0))
    queries, prototypes = queries - centre, prototypes - centre
    own = (weights * queries**2).sum(1, keepdims=True)
    return own - 2 * _dot(weights * queries, prototypes) + _dot(weights, prototypes**2)


class Scorer(nnx.Module):
    """Embeddings go through `prepare`, each support set through `prototype`, and then the call.

    A subclass needs only `compare`. Its `__init__` is given `features` and `rngs` if it names
    them, and its other keyword defaults are its settings.
    """

    ceiling = 0.0
    """The score of a perfect match."""
    compares_feature_maps = False
    """Whether it takes the flattened maps of a `RelationEncoder`, and no other embedding."""
    is_transductive = False
    """Whether a query's scores depend on the episode's other queries. A gallery refuses such a one."""
    iterates = False
    """Whether it takes many small steps. A CPU then scores several episodes at once."""
    is_weighted_distance = False
    """Whether it ranks as `L2` with its `weights` does, so that a table of distances can stand in.

    No subclass inherits this, since it may score in another way. It must say so again.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.is_weighted_distance = vars(cls).get("is_weighted_distance", False)

    def start_as_distance(self) -> None:
        """Changes fresh weights, if there are any, so that nearer means more alike."""

    def prepare(self, embeddings: Array) -> Array:
        """What is done to every embedding first, such as scaling it to unit length."""
        return embeddings

    def prototype(self, support: Float[Array, "*ways shots features"]) -> Array:
        """One row that stands for a person's support set: by default its mean."""
        return support.mean(-2)

    def __call__(
        self,
        queries: Array,
        prototypes: Array,
        present: Present = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "queries ways"]:
        """Ways that are not `present` are padding, and score minus infinity."""
        scores = self.compare(queries, replicated(prototypes, beside=prototypes), present, key)
        return scores if present is None else jnp.where(present, scores, -jnp.inf)

    def score_episode(
        self, support: Float[Array, "ways shots features"], queries: Array, present: Present = None
    ) -> Float[Array, "queries ways"]:
        """What a test calls, with prepared embeddings. By default it compares with prototypes."""
        return self(queries, self.prototype(support), present)

    def compare(
        self, queries: Array, prototypes: Array, present: Present, key: PRNGKeyArray | None
    ) -> Array:
        """[queries, ways] scores. Padding must not change those of the ways that are `present`."""
        raise NotImplementedError


class L2(Scorer):
    """Minus the squared distance to the prototype. Subclasses weight its features."""

    is_weighted_distance = True
    averages_distances = False
    """Whether it takes the mean distance to the support, not the distance to its mean."""
    deterministic = True
    """`train` clears it. A small episode's differences then take fewer kernels than products do."""

    def weights(self, features: int) -> Float[Array, " features"]:
        """How much each feature's squared difference counts."""
        return jnp.ones(features)

    def compare(
        self, queries: Array, prototypes: Array, present: Present, key: PRNGKeyArray | None
    ) -> Array:
        weights = self.weights(queries.shape[1])[None]
        if not self.deterministic and queries.size * len(prototypes) <= _MOST_DIFFERENCES:
            return self.ceiling - (weights[None] * _squared_differences(queries, prototypes)).sum(
                -1
            )
        return self.ceiling - squared_distances(queries, prototypes, weights)


class Cosine(L2):
    """1 - |q - p|^2 / 2 on unit embeddings, which for one shot is their cosine."""

    is_weighted_distance = True
    ceiling = 1.0

    def prepare(self, embeddings: Array) -> Array:
        return unit_length(embeddings)

    def weights(self, features: int) -> Array:
        return jnp.full(features, 0.5)


class MeanDistance(L2):
    """Minus the mean squared distance to the support recordings, for Siamese networks.

    That is the distance to their mean plus their spread, which the prototype carries last.
    """

    is_weighted_distance = True
    averages_distances = True

    def prototype(self, support: Array) -> Array:
        return jnp.concatenate([support.mean(-2), support.var(-2).sum(-1, keepdims=True)], axis=-1)

    def compare(
        self, queries: Array, prototypes: Array, present: Present, key: PRNGKeyArray | None
    ) -> Array:
        return super().compare(queries, prototypes[:, :-1], present, key) - prototypes[:, -1]


class Sim(L2):
    """SimID's Eq. 5: BN2(W BN1(d * d) + b), where d is the prototype minus the query.

    In evaluation mode it is a weighted squared distance plus a constant. The constant changes no
    probability and is left out.
    """

    is_weighted_distance = True

    def __init__(self, features: int, *, rngs: nnx.Rngs, starts_as_distance: bool = True) -> None:
        """The paper's weights start with random signs, and then score no better than chance."""
        self.first_norm = BatchNorm(features)
        self.linear = Dense(features, 1, rngs=rngs)
        self.second_norm = BatchNorm(1)
        if starts_as_distance:
            self.start_as_distance()

    def start_as_distance(self) -> None:
        self.linear.kernel[...] = -jnp.abs(self.linear.kernel[...])

    def weights(self, features: int) -> Array:
        return -self.first_norm.gain() * self.linear.kernel[...][:, 0] * self.second_norm.gain()

    def compare(
        self, queries: Array, prototypes: Array, present: Present, key: PRNGKeyArray | None
    ) -> Array:
        if self.first_norm.use_running_average:
            return super().compare(queries, prototypes, present, key)
        counted = jnp.ones(1, bool) if present is None else present[:, None]
        normalised = self.first_norm(_squared_differences(queries, prototypes), counted)
        weighted = (normalised * self.linear.kernel[...][:, 0]).sum(-1, keepdims=True)
        return self.second_norm(self.linear.add_bias(weighted), counted)[..., 0]


class ReleasedSim(Scorer):
    """Sim as SimID's code has it: d * d and the scores are each scaled to unit norm across ways."""

    def __init__(self, features: int, *, rngs: nnx.Rngs, starts_as_distance: bool = True) -> None:
        """The released weights start with random signs, and then score no better than chance."""
        self.linear = Dense(features, 1, rngs=rngs)
        if starts_as_distance:
            self.start_as_distance()

    def start_as_distance(self) -> None:
        self.linear.kernel[...] = jnp.abs(self.linear.kernel[...])

    def compare(
        self, queries: Array, prototypes: Array, present: Present, key: PRNGKeyArray | None
    ) -> Array:
        counted = jnp.ones(len(prototypes), bool) if present is None else present
        centre = jnp.mean(prototypes, 0, where=counted[:, None])
        q, p = queries - centre, jnp.where(counted[:, None], prototypes - centre, 0)
        # sum_p (q - p)^4 from the prototypes' moments; the first is zero.
        second, third, fourth = ((p**power).sum(0) for power in (2, 3, 4))
        norms = counted.sum(dtype=q.dtype) * q**4 + 6 * q**2 * second - 4 * q * third + fourth
        weights = self.linear.kernel[...][:, 0] * jax.lax.rsqrt(jnp.maximum(norms, 1e-24))
        distances = self.linear.add_bias(squared_distances(q, p, weights))
        return -unit_length(jnp.where(counted, distances, 0))
