"""A JAX function as an ONNX graph. This needs the `onnx` extra."""

from collections.abc import Callable

import jax
import jax2onnx
import numpy as np
import onnxruntime
from jaxtyping import Array

from simid_jax.errors import InputError

_CHECKED_WINDOWS = 3
_TOLERANCE = 2e-3


def converted(embed: Callable[[Array], Array], shape: tuple[int, ...], name: str) -> bytes:
    """With any batch size. A graph that does not give the function's embeddings is refused."""
    random = np.random.default_rng(0)
    windows = 1 + 0.1 * random.standard_normal((_CHECKED_WINDOWS, *shape), np.float32).cumsum(1) / 8
    expected = np.asarray(jax.jit(embed)(windows))
    try:
        graph = jax2onnx.to_onnx(
            embed, [("batch", *shape)], input_names=[name], output_names=["embeddings"]
        )
        content = graph.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        (embeddings,) = session.run(None, {name: windows})
    except Exception as error:  # An operation that either library lacks raises any type.
        cause = (str(error).splitlines() or [type(error).__name__])[0][:200]
        raise InputError(f"--format=onnx cannot express this model: {cause}") from error
    if not np.linalg.norm(embeddings - expected) <= _TOLERANCE * np.linalg.norm(expected):
        raise InputError("--format=onnx gave a graph that differs from the model; use stablehlo")
    return content
