"""Mixed precision and platform tuning, for our layers and for Flax's own."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from simid_jax.models.layers.basic import Weighted
from simid_jax.models.layers.covariance import Projected

_STOCK_PRODUCTS = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose)


def configure(module: nnx.Module, compute_dtype: DTypeLike, platform: str | None) -> None:
    """Sets the type of the matrix products, and the platform to tune for.

    Weights and norms stay float32. So do recurrent cells, whose carry must keep one type. A stock
    layer that was built with a `dtype` of its own keeps it.
    """
    layers = [layer for _, layer in nnx.iter_modules(module)]
    cells = [layer for layer in layers if isinstance(layer, nnx.RNNCellBase)]
    recurrent = {id(layer) for cell in cells for _, layer in nnx.iter_modules(cell)}
    for layer in layers:
        if isinstance(layer, Weighted):
            layer.compute_dtype, layer.platform = compute_dtype, platform
        elif isinstance(layer, Projected):
            layer.platform = platform
        elif isinstance(layer, _STOCK_PRODUCTS) and id(layer) not in recurrent:
            _set_stock_dtype(layer, compute_dtype)


def _set_stock_dtype(layer: Any, compute_dtype: DTypeLike) -> None:
    if layer.dtype is None or hasattr(layer, "dtype_is_configured"):
        layer.dtype, layer.dtype_is_configured = jnp.dtype(compute_dtype), True
