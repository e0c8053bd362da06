"""Wi-PER81's six backbones in PyTorch, layer for layer as torchvision builds them."""

from collections.abc import Callable

import jax
import torch
from torch import Tensor, nn

from simid_jax.models.backbones.densenet import DenseNetConfig
from simid_jax.models.backbones.mobile import EFFICIENTNET_B0, MOBILENET_V3_SMALL, MobileConfig


def _baseline() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
    )


def _vgg(depths: tuple[int, ...]) -> nn.Module:
    layers, inputs = nn.Sequential(), 3
    for depth, width in zip(depths, (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            layers += nn.Sequential(
                nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(True)
            )
            inputs = width
        layers.append(nn.MaxPool2d(2))
    return layers


def _conv(inputs: int, outputs: int, taps: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False)


def _norm_conv(inputs: int, outputs: int, taps: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(True), _conv(inputs, outputs, taps))


class _DenseBlock(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def _densenet(config: DenseNetConfig) -> nn.Module:
    width = config.stem_width
    layers = nn.Sequential(
        _conv(3, width, 7, 2), nn.BatchNorm2d(width), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    )
    for index, count in enumerate(config.layers_per_block):
        if index:
            layers += _norm_conv(width, width // 2, 1).append(nn.AvgPool2d(2))
            width //= 2
        layers.append(block := _DenseBlock())
        for _ in range(count):
            bottleneck = _norm_conv(width, config.bottleneck, 1)
            block.append(bottleneck + _norm_conv(config.bottleneck, config.growth, 3))
            width += config.growth
    return layers.append(nn.BatchNorm2d(width))


class _Gate(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return x + y if y.shape == x.shape else y


def _activation(ours: Callable[..., object]) -> nn.Module:
    kinds: dict[object, type[nn.Module]] = {jax.nn.relu: nn.ReLU, jax.nn.silu: nn.SiLU}
    return kinds.get(ours, nn.Hardswish)(inplace=True)


def _mobile(config: MobileConfig, gate: type[nn.Module]) -> nn.Module:
    """Without stochastic depth, which spares this side a little work."""

    def normed(conv: nn.Module, width: int, ours: Callable[..., object]) -> nn.Sequential:
        return nn.Sequential(conv, nn.BatchNorm2d(width), _activation(ours))

    inputs = config.stem_width
    layers = normed(_conv(3, inputs, 3, 2), inputs, config.activation)
    for wide, taps, stride, squeezed, outputs, activation in config.blocks:
        layers.append(block := _Residual())
        if wide != inputs:
            block.append(normed(_conv(inputs, wide, 1), wide, activation))
        block.append(normed(_conv(wide, wide, taps, stride, groups=wide), wide, activation))
        if squeezed:
            squeeze, excite = nn.Conv2d(wide, squeezed, 1), nn.Conv2d(squeezed, wide, 1)
            between = _activation(config.squeeze_activation)
            block.append(_Gate(nn.AdaptiveAvgPool2d(1), squeeze, between, excite, gate()))
        block.extend([_conv(wide, outputs, 1), nn.BatchNorm2d(outputs)])
        inputs = outputs
    return layers + normed(_conv(inputs, config.features, 1), config.features, config.activation)


BACKBONES: dict[str, Callable[[], nn.Module]] = {
    "baseline_dropout": _baseline,
    "vgg16": lambda: _vgg((2, 2, 3, 3, 3)),
    "vgg19": lambda: _vgg((2, 2, 4, 4, 4)),
    "densenet121": lambda: _densenet(DenseNetConfig()),
    "efficientnet_b0": lambda: _mobile(EFFICIENTNET_B0, nn.Sigmoid),
    "mobilenet_v3": lambda: _mobile(MOBILENET_V3_SMALL, nn.Hardsigmoid),
}
"""By the names of our encoders."""
