"""Wi-PER81's heatmaps: as the published pictures, and as the models' input on the device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

PICTURE_SHAPE = (369, 496)
INPUT_SHAPE = (128, 172)


@functools.cache
def _viridis() -> UInt8[np.ndarray, "256 3"]:
    import matplotlib

    return matplotlib.colormaps["viridis"](np.arange(256), bytes=True)[:, :3]


def _colour_index(windows: np.ndarray | Array) -> np.ndarray | Array:
    low = windows.min((-2, -1), keepdims=True)
    span = windows.max((-2, -1), keepdims=True) - low
    return ((windows - low) / span.clip(min=1e-30) * 256).clip(max=255).astype(np.int32)


def _picture_sources(packets: int, subcarriers: int) -> tuple[np.ndarray, np.ndarray]:
    """The packet that each pixel row shows, and the subcarrier that each column shows."""
    height, width = PICTURE_SHAPE
    rows = (np.arange(height) + 1.5) * packets / (height + 1)
    columns = (np.arange(width) + 0.5) * subcarriers / width
    return rows.astype(int), columns.astype(int)


def picture(window: Float[np.ndarray, "packets subcarriers"]) -> UInt8[np.ndarray, "369 496 3"]:
    """One window, scaled by its own range, coloured and enlarged as in the published files."""
    rows, columns = _picture_sources(*window.shape)
    return _viridis()[_colour_index(window)][rows][:, columns]


def picture_to_input(pixels: UInt8[np.ndarray, "height width 3"]) -> Float[np.ndarray, "128 172 3"]:
    """Resizes with Pillow itself, whose rounding the authors' checkpoints were trained on."""
    from PIL import Image

    resized = Image.fromarray(pixels).resize(INPUT_SHAPE[::-1], Image.Resampling.BILINEAR)
    return np.asarray(resized, np.float32) / 255


def _enlarge_and_resize(sources: np.ndarray, count: int, size: int) -> np.ndarray:
    """[size, count]: enlarging to `sources`, then an antialiased bilinear resize."""
    scale = len(sources) / size
    distance = np.arange(len(sources)) + 0.5 - (np.arange(size)[:, None] + 0.5) * scale
    weights = np.maximum(0, 1 - np.abs(distance) / scale)
    return (weights / weights.sum(1, keepdims=True) @ np.eye(count)[sources]).astype(np.float32)


def render(windows: Float[Array, "batch packets subcarriers"]) -> Float[Array, "batch 128 172 3"]:
    """`picture_to_input(picture(window))` without its rounding, as two small matrix products."""
    packets, subcarriers = windows.shape[1:]
    rows, columns = _picture_sources(packets, subcarriers)
    colours = jnp.asarray(_viridis() / np.float32(255))[_colour_index(windows)]
    down = _enlarge_and_resize(rows, packets, INPUT_SHAPE[0])
    # Acting on each colour alike keeps channels last, so nothing is transposed.
    across = np.kron(
        _enlarge_and_resize(columns, subcarriers, INPUT_SHAPE[1]).T, np.eye(3, dtype="f")
    )
    batch = windows.shape[0]
    with jax.default_matmul_precision("highest"):
        tall = jnp.broadcast_to(down, (batch, *down.shape)) @ colours.reshape(batch, packets, -1)
        return (tall @ across).reshape(batch, *INPUT_SHAPE, 3)
