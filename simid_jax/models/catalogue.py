"""Encoders by name. Each entry takes the number of input channels and the random streams."""

from collections.abc import Callable

from flax import nnx

from simid_jax.models.conventional import DualAttention, MultiScaleCNN
from simid_jax.models.densenet import DenseNet, DenseNetTrunk
from simid_jax.models.layers import Encoder
from simid_jax.models.mobile_backbones import EFFICIENTNET_B0, MOBILENET_V3_SMALL, MobileNetwork
from simid_jax.models.packet_mlp import PacketMLP
from simid_jax.models.plain_backbones import VGG, VGG16, VGG19, Baseline
from simid_jax.models.resnet import RESNET10, SE_RESNET10, SE_RESNET18, ResNet
from simid_jax.models.signature import SignatureNetwork
from simid_jax.models.two_stream import TwoStream

Catalogue = dict[str, Callable[[int, nnx.Rngs], Encoder]]

SIMID_ENCODERS: Catalogue = {
    "se_resnet10": lambda channels, rngs: ResNet(channels, SE_RESNET10, rngs=rngs),
    "se_resnet18": lambda channels, rngs: ResNet(channels, SE_RESNET18, rngs=rngs),
    "resnet10": lambda channels, rngs: ResNet(channels, RESNET10, rngs=rngs),
    "densenet121": lambda channels, rngs: DenseNet(channels, rngs=rngs),
}

SERIES_ENCODERS: Catalogue = {
    **SIMID_ENCODERS,
    "two_stream": lambda channels, rngs: TwoStream(channels, rngs=rngs),
    "multi_scale_cnn": lambda channels, rngs: MultiScaleCNN(channels, rngs=rngs),
    "dual_attention": lambda channels, rngs: DualAttention(channels, rngs=rngs),
    "packet_mlp": lambda channels, rngs: PacketMLP(channels, rngs=rngs),
}

HEATMAP_ENCODERS: Catalogue = {
    "baseline": lambda _, rngs: SignatureNetwork(Baseline(rngs=rngs), (32, 43, 64), 0, rngs=rngs),
    "baseline_dropout": lambda _, rngs: SignatureNetwork(
        Baseline(rngs=rngs), (32, 43, 64), rngs=rngs
    ),
    "vgg16": lambda _, rngs: SignatureNetwork(VGG(VGG16, rngs=rngs), (4, 5, 512), rngs=rngs),
    "vgg19": lambda _, rngs: SignatureNetwork(VGG(VGG19, rngs=rngs), (4, 5, 512), rngs=rngs),
    "densenet121": lambda _, rngs: SignatureNetwork(
        DenseNetTrunk(3, axes=2, rngs=rngs), (4, 5, 1024), rngs=rngs
    ),
    "efficientnet_b0": lambda _, rngs: SignatureNetwork(
        MobileNetwork(EFFICIENTNET_B0, rngs=rngs), (4, 6, 1280), rngs=rngs
    ),
    "mobilenet_v3": lambda _, rngs: SignatureNetwork(
        MobileNetwork(MOBILENET_V3_SMALL, rngs=rngs), (4, 6, 576), rngs=rngs
    ),
}
