"""A file in, CSI out. The format is found from the content, never from the file's name."""

from simid_jax.captures.capture import Capture
from simid_jax.captures.reading import read_capture

__all__ = ["Capture", "read_capture"]
