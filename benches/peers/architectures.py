"""Published architectures with seeded random weights. Each builder gives a model and an input for it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, Tensor]


class OneOutput(nn.Module):  # type: ignore[misc]
    """A model that gives several values, as one that gives the value `key`."""

    def __init__(self, model: nn.Module, key: int | str = 0) -> None:
        super().__init__()
        self.model, self.key = model, key

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[self.key]


class Residual(nn.Sequential):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def picture(height: int, width: int | None = None) -> Tensor:
    return torch.randn(1, 3, height, width or height)


def from_torchvision(name: str, side: int) -> Built:
    import torchvision

    return torchvision.models.get_model(name), picture(side)


def from_timm(name: str, side: int) -> Built:
    import timm

    return timm.create_model(name, exportable=True), picture(side)


def deeplab_mobile() -> Built:
    import torchvision

    model = torchvision.models.get_model("deeplabv3_mobilenet_v3_large", weights_backbone=None)
    return OneOutput(model, "out"), picture(512)


def depth_anything() -> Built:
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation

    return OneOutput(DepthAnythingForDepthEstimation(DepthAnythingConfig())), picture(518)


def whisper_encoder() -> Built:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    return OneOutput(WhisperEncoder(WhisperConfig())), torch.randn(1, 80, 3000)


def hifigan() -> Built:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig(initializer_range=0.03)), torch.randn(1, 200, 80)


def style_720p() -> Built:
    """The style transfer network of Johnson, Alahi and Fei-Fei (2016), with upsampling before its last layers."""

    def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
        return [nn.ReflectionPad2d(size // 2), nn.Conv2d(inputs, outputs, size, stride)]

    def normed(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
        return [*conv(inputs, outputs, size, stride), nn.InstanceNorm2d(outputs, affine=True)]

    layers = [*normed(3, 32, 9), nn.ReLU(), *normed(32, 64, 3, 2), nn.ReLU(), *normed(64, 128, 3, 2), nn.ReLU()]
    layers += [Residual(*normed(128, 128, 3), nn.ReLU(), *normed(128, 128, 3)) for _ in range(5)]
    for channels in 128, 64:
        layers += [nn.Upsample(scale_factor=2), *normed(channels, channels // 2, 3), nn.ReLU()]
    return nn.Sequential(*layers, *conv(32, 3, 9)), picture(720, 1280)


def wav2vec2() -> Built:
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    return OneOutput(Wav2Vec2Model(Wav2Vec2Config(num_hidden_layers=4))), torch.randn(1, 64000)


def segformer() -> Built:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    return OneOutput(SegformerForSemanticSegmentation(SegformerConfig())), picture(512)


# The models that kernels are tuned on.
TUNED: dict[str, Callable[[], Built]] = {
    "efficientnet_b0": lambda: from_torchvision("efficientnet_b0", 224),
    "convnext_tiny": lambda: from_torchvision("convnext_tiny", 224),
    "deeplab_mobile": deeplab_mobile,
    "cspdarknet_640": lambda: from_timm("cspdarknet53", 640),
    "depth_anything": depth_anything,
    "whisper_encoder": whisper_encoder,
    "hifigan": hifigan,
    "style_720p": style_720p,
}
# These show whether that tuning carries over.
OTHERS: dict[str, Callable[[], Built]] = {
    "regnety_008": lambda: from_timm("regnety_008", 224),
    "resnext50": lambda: from_timm("resnext50_32x4d", 224),
    "mixnet_s": lambda: from_timm("mixnet_s", 224),
    "swin_t": lambda: from_torchvision("swin_t", 224),
    "segformer": segformer,
    "wav2vec2": wav2vec2,
}


def build(name: str, device: str) -> Built:
    """A model for inference. Its batch norms get their statistics from real activations, so that values stay near 1."""
    torch.manual_seed(0)
    model, x = (TUNED | OTHERS)[name]()
    model.eval().requires_grad_(False).to(device)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    if norms:
        for norm in norms:
            norm.train().momentum = 1.0
        model(torch.cat([x, *(gain * torch.randn_like(x) for gain in (0.5, 1, 2))]).to(device))
    return model.eval(), x.to(device)
