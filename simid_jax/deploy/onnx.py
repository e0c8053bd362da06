"""A JAX function as an ONNX graph. This needs the `onnx` extra."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import jax
import jax2onnx
import numpy as np
import onnx
import onnxruntime
from jax.interpreters import partial_eval
from jaxtyping import Array

from simid_jax.errors import InputError

_CHECKED_WINDOWS = 3
_TOLERANCE = 1e-2  # Rounding alone moves a covariance's features by up to 2e-3.
_ONLY_FATAL_ERRORS = 4


def converted(embed: Callable[[Array], Array], shape: tuple[int, ...], name: str) -> bytes:
    """With any batch size. A graph that does not give the function's embeddings is refused."""
    random = np.random.default_rng(0)
    windows = 1 + 0.1 * random.standard_normal((_CHECKED_WINDOWS, *shape), np.float32).cumsum(1) / 8
    expected, embed_one = np.asarray(jax.jit(embed)(windows)), _for_one_window(embed, shape)
    # Some operations, padding among them, convert only at a fixed size, as they have in a loop.
    for batched in (jax.vmap(embed_one), lambda windows: jax.lax.map(embed_one, windows)):
        try:
            content = _graph(batched, shape, name)
            embeddings = _run(content, name, windows)
        except Exception as error:  # An operation that either library lacks raises any type.
            cause = (str(error).splitlines() or [type(error).__name__])[0][:200]
            continue
        if np.linalg.norm(embeddings - expected) <= _TOLERANCE * np.linalg.norm(expected):
            return content
        cause = "the graph gives other embeddings"
    raise InputError(f"--format=onnx cannot express this model ({cause}); use stablehlo")


def _for_one_window(
    embed: Callable[[Array], Array], shape: tuple[int, ...]
) -> Callable[[Array], Array]:
    """Traced now, before jax2onnx swaps Flax's layers for its own, which lack newer arguments.

    What the result does not depend on is dropped, such as the keys that a recurrent layer splits.
    """
    traced = jax.make_jaxpr(embed)(jax.ShapeDtypeStruct((1, *shape), np.float32))
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True], instantiate=True)
    return lambda window: jax.core.eval_jaxpr(needed, traced.consts, window[None])[0][0]


def _graph(embed: Callable[[Array], Array], shape: tuple[int, ...], name: str) -> bytes:
    with _contained():
        model = jax2onnx.to_onnx(
            embed, [("batch", *shape)], input_names=[name], output_names=["embeddings"]
        )
    _drop_unused_constants(model.graph)
    return model.SerializeToString()


def _drop_unused_constants(graph: onnx.GraphProto) -> set[str]:
    """ONNX Runtime would warn of each. Returns the names that the graph and its loops read."""
    used = {output.name for output in graph.output}
    for node in graph.node:
        used.update(node.input)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                used |= _drop_unused_constants(attribute.g)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
    return used


def _run(content: bytes, name: str, windows: np.ndarray) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_ERRORS
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return session.run(None, {name: windows})[0]


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """jax2onnx replaces `jnp.cumsum` for good, and logs a traceback for each plugin that fails."""
    loggers = [logging.getLogger(name) for name in ("jax2onnx", "onnx_ir")]
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, jax.numpy, "cumsum", jax.numpy.cumsum)
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
