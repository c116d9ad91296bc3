"""The networks. Each is a `Sequential`, built for samples of `shape` and for `classes` outputs."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torchvision
from torch import Tensor, nn

from lightning_geom._errors import unknown

Shape = Sequence[int]


class CosActivation(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.cos()


class SquareActivation(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.square()


ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "cos": CosActivation,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "hardtanh": nn.Hardtanh,
    "square": SquareActivation,
}


class ScaledLinear(nn.Linear):
    """`scale * W x + b`."""

    def __init__(self, inputs: int, outputs: int, bias: bool, scale: float) -> None:
        super().__init__(inputs, outputs, bias)
        self.scale = scale

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input if self.scale == 1 else input * self.scale)


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def mlp(
    shape: Shape,
    classes: int,
    widths: Sequence[int],
    activation: str = "relu",
    layer_scale: float | Sequence[float] = 1.0,
    bias: bool = True,
) -> nn.Sequential:
    if activation not in ACTIVATIONS:
        raise ValueError(unknown("activation", activation, ACTIVATIONS))
    if not isinstance(widths, Sequence) or not all(isinstance(width, int) and width > 0 for width in widths):
        raise ValueError(f"`widths` must be a list of positive integers, such as [256,256], got {widths}.")
    scales = [1.0, *(layer_scale if isinstance(layer_scale, Sequence) else [layer_scale] * len(widths))]
    if len(scales) != len(widths) + 1 or not all(isinstance(scale, int | float) for scale in scales):
        raise ValueError(f"`layer_scale` must be one number or a list of {len(widths)}, got {layer_scale}.")
    sizes = [math.prod(shape), *widths]
    layers: dict[str, nn.Module] = {"flatten": nn.Flatten()}
    for number, width in enumerate(widths, 1):
        layers[f"linear{number}"] = ScaledLinear(sizes[number - 1], width, bias, scales[number - 1])
        layers[f"{activation}{number}"] = ACTIVATIONS[activation]()
    return _named(**layers, head=ScaledLinear(sizes[-1], classes, bias, scales[-1]))


def _channels(shape: Shape, least: int, most: float = math.inf) -> int:
    if len(shape) != 3:
        raise ValueError("This model needs images, and the data are vectors. Use model=mlp.")
    if not least <= shape[-1] <= most:
        raise ValueError(f"`input_size` must be from {least} to {most} for this model, got {shape[-1]}.")
    return shape[0]


def mnist_cnn(shape: Shape, classes: int) -> nn.Sequential:
    """The paper's MNIST network."""
    return _named(
        conv1=nn.Conv2d(_channels(shape, 28, 31), 20, 5),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(20, 50, 5),
        pool2=nn.MaxPool2d(2),
        conv3=nn.Conv2d(50, 500, 4),
        relu=nn.ReLU(),
        flatten=nn.Flatten(),
        head=nn.Linear(500, classes),
    )


def cifar_cnn(shape: Shape, classes: int) -> nn.Sequential:
    """The paper's CIFAR-10 network."""
    return _named(
        conv1=nn.Conv2d(_channels(shape, 32, 39), 64, 5, padding=2),
        pool1=nn.MaxPool2d(3, 2, ceil_mode=True),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(64, 64, 5, padding=2),
        relu2=nn.ReLU(),
        pool2=nn.AvgPool2d(3, 2, ceil_mode=True),
        conv3=nn.Conv2d(64, 64, 5, padding=2),
        relu3=nn.ReLU(),
        pool3=nn.AvgPool2d(3, 2, ceil_mode=True),
        conv4=nn.Conv2d(64, 64, 4),
        relu4=nn.ReLU(),
        flatten=nn.Flatten(),
        head=nn.Linear(64, classes),
    )


def vgg19(shape: Shape, classes: int) -> nn.Sequential:
    """torchvision's VGG-19, with the same parameter names."""
    channels = _channels(shape, 32)
    net = torchvision.models.vgg19(num_classes=classes, init_weights=False)
    net.features[0] = nn.Conv2d(channels, 64, 3, padding=1)
    return _named(features=net.features, avgpool=net.avgpool, flatten=nn.Flatten(), classifier=net.classifier)


def resnet18(shape: Shape, classes: int) -> nn.Sequential:
    """torchvision's ResNet-18, with the same parameter names."""
    layers = dict(torchvision.models.resnet18(num_classes=classes).named_children())
    layers["conv1"] = nn.Conv2d(_channels(shape, 8), 64, 7, stride=2, padding=3, bias=False)
    head = layers.pop("fc")
    return _named(**layers, flatten=nn.Flatten(), fc=head)
