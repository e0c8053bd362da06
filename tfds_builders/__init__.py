"""TFDS builders that need no TensorFlow. Importing this registers them with `tfds.builder`."""

from tfds_builders.folder import Folder
from tfds_builders.simulated import Simulated
from tfds_builders.wi_per81 import WiPer81
from tfds_builders.xrf55 import Xrf55

__all__ = ["Folder", "Simulated", "WiPer81", "Xrf55"]
