"""Any of our NNX modules as a Flax Linen module."""

from flax import linen, nnx


def to_linen(module: nnx.Module) -> linen.Module:
    """`init` returns the module's present weights, as ordinary `params` and `batch_stats`.

    The wrapper keeps the module's mode. In training mode, apply it with `mutable="batch_stats"`.
    """
    graph, state = nnx.split(module)
    return nnx.bridge.to_linen(lambda rngs: nnx.merge(graph, state, copy=True))
