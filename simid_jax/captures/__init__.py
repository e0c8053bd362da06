"""A file in, CSI out. The format is found from the content, never from the file's name."""

from simid_jax.captures.capture import Capture, Request
from simid_jax.captures.channels import Channel
from simid_jax.captures.formats import FORMATS, Format
from simid_jax.captures.reading import read_capture

__all__ = ["FORMATS", "Capture", "Channel", "Format", "Request", "read_capture"]
