"""SimID's network in PyTorch: the opponent in the benchmark."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.sheet import TORCH_DEVICE

_WIDTHS = (128, 128, 256, 512)


def _conv_norm(inputs: int, outputs: int, taps: int, stride: int, flat: bool) -> nn.Module:
    """`flat` treats time as an image one row high, for which PyTorch has channels-last kernels."""
    if flat:
        conv = nn.Conv2d(inputs, outputs, (1, taps), (1, stride), (0, taps // 2), bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs))
    return nn.Sequential(
        nn.Conv1d(inputs, outputs, taps, stride, taps // 2, bias=False), nn.BatchNorm1d(outputs)
    )


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, flat: bool) -> None:
        super().__init__()
        self.first, self.second = (
            _conv_norm(inputs, width, 3, stride, flat),
            _conv_norm(width, width, 3, 1, flat),
        )
        self.squeeze, self.excite = (
            nn.Linear(width, width // 16, False),
            nn.Linear(width // 16, width, False),
        )
        self.shortcut = _conv_norm(inputs, width, 1, stride, flat) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x).relu_())
        gate = self.excite(self.squeeze(y.mean(tuple(range(2, y.ndim)))).relu_()).sigmoid()
        return (y * gate.view(*gate.shape, *[1] * (y.ndim - 2)) + self.shortcut(x)).relu_()


class SimID(nn.Module):
    """SE-ResNet10 and Eq. 5. Input is [batch, time, channels] if `flat`, else channels first."""

    def __init__(self, channels: int, flat: bool = False) -> None:
        super().__init__()
        pool = nn.MaxPool2d((1, 3), (1, 2), (0, 1)) if flat else nn.MaxPool1d(3, 2, 1)
        stages = zip((_WIDTHS[0], *_WIDTHS), _WIDTHS, (1, 2, 2, 2), strict=False)
        blocks = [_Block(*stage, flat) for stage in stages]
        self.trunk = nn.Sequential(
            _conv_norm(channels, _WIDTHS[0], 7, 2, flat), nn.ReLU(True), pool, *blocks
        )
        self.sim = nn.Sequential(
            nn.BatchNorm1d(_WIDTHS[-1]), nn.Linear(_WIDTHS[-1], 1), nn.BatchNorm1d(1)
        )
        self.flat = flat
        self.to(TORCH_DEVICE)
        if flat:
            self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def embed(self, x: Tensor) -> Tensor:
        y = self.trunk(x[:, None].permute(0, 3, 1, 2) if self.flat else x)
        return y.mean(tuple(range(2, y.ndim)))

    def forward(self, x: Tensor, ways: int, shots: int) -> Tensor:
        embeddings = self.embed(x)
        prototypes = embeddings[: ways * shots].view(ways, shots, -1).mean(1)
        squares = (embeddings[ways * shots :, None] - prototypes).square()
        return self.sim(squares.flatten(0, 1)).view(-1, ways)

    def loss(self, x: Tensor, labels: Tensor, ways: int, shots: int) -> Tensor:
        return functional.cross_entropy(self(x, ways, shots).float(), labels)
