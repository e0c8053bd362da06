"""Flax NNX encoders and scorers. They need nothing else from this package, so they can be copied."""

from simid_jax.models.backbones.densenet import DenseNetConfig
from simid_jax.models.encoders.base import Encoder
from simid_jax.models.encoders.densenet import DenseNet
from simid_jax.models.encoders.packet_mlp import PacketMLP, PacketMLPConfig
from simid_jax.models.encoders.resnet import (
    RESNET10,
    SE_RESNET10,
    SE_RESNET18,
    ResNet,
    ResNetConfig,
)
from simid_jax.models.encoders.signature import SignatureConfig, SignatureNetwork
from simid_jax.models.encoders.two_stream import TwoStream, TwoStreamConfig
from simid_jax.models.layers.decimated import Decimated
from simid_jax.models.linen import to_linen
from simid_jax.models.precision import configure
from simid_jax.models.scorers import L2, Cosine, MeanDistance, ReleasedSim, Scorer, Sim
from simid_jax.models.snapshot import Snapshot

__all__ = [
    "L2",
    "RESNET10",
    "SE_RESNET10",
    "SE_RESNET18",
    "Cosine",
    "Decimated",
    "DenseNet",
    "DenseNetConfig",
    "Encoder",
    "MeanDistance",
    "PacketMLP",
    "PacketMLPConfig",
    "ReleasedSim",
    "ResNet",
    "ResNetConfig",
    "Scorer",
    "SignatureConfig",
    "SignatureNetwork",
    "Sim",
    "Snapshot",
    "TwoStream",
    "TwoStreamConfig",
    "configure",
    "to_linen",
]
