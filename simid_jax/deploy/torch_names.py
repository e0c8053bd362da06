"""Where each of our layers is in the authors' PyTorch state dicts."""

from collections.abc import Iterator
from typing import Any

from flax import nnx

from simid_jax.models.backbones.densenet import DenseNetTrunk
from simid_jax.models.backbones.mobile import EFFICIENTNET_B0, EFFICIENTNET_STAGES, MobileNetwork
from simid_jax.models.backbones.plain import VGG, Baseline
from simid_jax.models.encoders.densenet import DenseNet
from simid_jax.models.encoders.resnet import ResNet
from simid_jax.models.encoders.signature import SignatureNetwork
from simid_jax.models.layers.basic import ConvNorm, SqueezeExcite
from simid_jax.models.layers.normalisation import InstanceNorm

Layers = Iterator[tuple[str, nnx.Module]]
"""Our layers, each with its name in PyTorch."""


def _conv_norm(conv: str, norm: str, layer: Any) -> Layers:
    yield conv, layer.conv
    yield norm, layer.norm


def _resnet(encoder: ResNet) -> Layers:
    norm = "in" if isinstance(encoder.stem.norm, InstanceNorm) else "bn"
    yield from _conv_norm("conv1", f"{norm}1", encoder.stem)
    for stage, blocks in enumerate(encoder.stages, start=1):
        for index, block in enumerate(blocks):
            at = f"layer{stage}.{index}"
            yield from _conv_norm(f"{at}.conv1", f"{at}.{norm}1", block.first)
            yield from _conv_norm(f"{at}.conv2", f"{at}.{norm}2", block.second)
            if block.gate:
                yield f"{at}.se.fc.0", block.gate.squeeze
                yield f"{at}.se.fc.2", block.gate.excite
            if block.shortcut:
                yield from _conv_norm(f"{at}.downsample.0", f"{at}.downsample.1", block.shortcut)


def _densenet(trunk: DenseNetTrunk, root: str) -> Layers:
    yield from _conv_norm(f"{root}.conv0", f"{root}.norm0", trunk.stem)
    for block, layers in enumerate(trunk.blocks, start=1):
        for index, layer in enumerate(layers, start=1):
            at = f"{root}.denseblock{block}.denselayer{index}"
            yield from _conv_norm(f"{at}.conv1", f"{at}.norm1", layer.bottleneck)
            yield from _conv_norm(f"{at}.conv2", f"{at}.norm2", layer.grow)
    for index, transition in enumerate(trunk.transitions, start=1):
        at = f"{root}.transition{index}"
        yield from _conv_norm(f"{at}.conv", f"{at}.norm", transition)
    yield f"{root}.norm5", trunk.norm


def _vgg(backbone: VGG) -> Layers:
    position = 0
    for stage in backbone.stages:
        for layer in stage:
            yield from _conv_norm(f"model.{position}", f"model.{position + 1}", layer)
            position += 3
        position += 1


def _mobile(backbone: MobileNetwork) -> Layers:
    def sequential(at: str, layer: ConvNorm) -> Layers:
        return _conv_norm(f"{at}.0", f"{at}.1", layer)

    places = [f"{index + 1}" for index in range(len(backbone.blocks))]
    if len(places) == len(EFFICIENTNET_B0.blocks):
        stages = enumerate(EFFICIENTNET_STAGES, start=1)
        places = [f"{index}.{repeat}" for index, stage in stages for repeat in range(stage[-1])]
    yield from sequential("model.0", backbone.stem)
    for place, block in zip(places, backbone.blocks, strict=True):
        for index, layer in enumerate(block.layers):
            at = f"model.{place}.block.{index}"
            if isinstance(layer, SqueezeExcite):
                yield from ((f"{at}.fc1", layer.squeeze), (f"{at}.fc2", layer.excite))
            else:
                yield from sequential(at, layer)
    yield from sequential(f"model.{int(places[-1].split('.')[0]) + 1}", backbone.top)


def layers_of(encoder: nnx.Module) -> Layers:
    """Each weighted layer and norm, with the prefix of its tensors' names."""
    match encoder:
        case ResNet():
            yield from _resnet(encoder)
        case DenseNet():
            yield from _densenet(encoder.trunk, "features")
        case SignatureNetwork():
            yield from layers_of(encoder.backbone)  # type: ignore[arg-type]
            yield from (("fc1", encoder.first), ("fc2", encoder.second))
        case Baseline():
            yield from (("conv1", encoder.first), ("conv2", encoder.second))
        case VGG():
            yield from _vgg(encoder)
        case DenseNetTrunk():
            yield from _densenet(encoder, "model")
        case MobileNetwork():
            yield from _mobile(encoder)
