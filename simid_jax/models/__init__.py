"""Flax NNX encoders and scorers. They need nothing else from this package, so they can be copied."""

from simid_jax.models.catalogue import HEATMAP_ENCODERS, SERIES_ENCODERS, SIMID_ENCODERS
from simid_jax.models.decimated import Decimated
from simid_jax.models.densenet import DenseNet
from simid_jax.models.layers import Encoder, configure
from simid_jax.models.linen import to_linen
from simid_jax.models.packet_mlp import PacketMLP
from simid_jax.models.resnet import RESNET10, SE_RESNET10, SE_RESNET18, ResNet, ResNetConfig
from simid_jax.models.scorers import L2, Cosine, MeanDistance, ReleasedSim, Scorer, Sim
from simid_jax.models.signature import SignatureNetwork
from simid_jax.models.two_stream import TwoStream

__all__ = [
    "HEATMAP_ENCODERS",
    "L2",
    "RESNET10",
    "SERIES_ENCODERS",
    "SE_RESNET10",
    "SE_RESNET18",
    "SIMID_ENCODERS",
    "Cosine",
    "Decimated",
    "DenseNet",
    "Encoder",
    "MeanDistance",
    "PacketMLP",
    "ReleasedSim",
    "ResNet",
    "ResNetConfig",
    "Scorer",
    "SignatureNetwork",
    "Sim",
    "TwoStream",
    "configure",
    "to_linen",
]
