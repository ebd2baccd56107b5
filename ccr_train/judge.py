"""The judge: a ResNet-18 that names each domain's attribute. It measures editors and never trains them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional

from ccr_runtime.errors import BundleError, first_line
from ccr_runtime.files import write_atomically
from ccr_train.data.labels import OTHER
from ccr_train.devices import channels_last
from ccr_train.model import to_tensor

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)
_CHUNK = 32


@dataclass(frozen=True)
class JudgeConfig:
    domains: dict[str, list[str]]
    specs: dict[str, str]  # the `--domain` options, with which test labels are read in the same way
    size: int
    origin: str


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend(
                [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
            )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x))


class ResNet18(nn.Sequential):
    """Pictures in [-1, 1] -> 512 features, under the tensor names that timm and torchvision share.

    It is written out because both of those need a torchvision that matches the installed torch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU()
        self.pool = nn.MaxPool2d(3, 2, 1)
        for number, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
            self.add_module(
                f"layer{number}", nn.Sequential(_Block(inputs, outputs), _Block(outputs, outputs))
            )
        self.mean = nn.Buffer(torch.tensor(_IMAGENET_MEAN)[:, None, None], persistent=False)
        self.deviation = nn.Buffer(torch.tensor(_IMAGENET_DEVIATION)[:, None, None], persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        features: Tensor = ((input + 1) / 2 - self.mean) / self.deviation
        for layer in self:
            features = layer(features)
        return features.mean((2, 3))


def pretrained_resnet(source: str) -> ResNet18:
    """From a safetensors file, or a repository on the Hugging Face hub."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    network = ResNet18()
    try:
        tensors = load_file(
            source if Path(source).is_file() else hf_hub_download(source, "model.safetensors")
        )
        network.load_state_dict({name: t for name, t in tensors.items() if not name.startswith("fc.")})
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise BundleError(
            f"cannot load a ResNet-18 from {source} ({first_line(error)}); pass a file with --backbone"
        ) from error
    return network


class Judge(nn.Module):
    """Each head has one logit per attribute, and a last one for 'none of these'."""

    def __init__(self, config: JudgeConfig, backbone: ResNet18 | None = None) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone or ResNet18()
        self.heads = nn.ModuleList(nn.Linear(512, len(names) + 1) for names in config.domains.values())

    def forward(self, pictures: Tensor) -> dict[str, Tensor]:
        pictures = functional.interpolate(pictures, self.config.size, mode="bilinear", antialias=True)
        features = self.backbone(pictures.contiguous(memory_format=torch.channels_last))
        return {name: head(features) for name, head in zip(self.config.domains, self.heads, strict=True)}

    @torch.inference_mode()
    def predict(self, faces: Tensor) -> dict[str, Tensor]:
        """uint8 N,H,W,3 -> per domain, an attribute's index or OTHER."""
        device = self.backbone.mean.device
        chunks = [self(to_tensor(chunk.to(device))) for chunk in faces.split(_CHUNK)]
        verdicts = {}
        for name, attributes in self.config.domains.items():
            best = torch.cat([chunk[name] for chunk in chunks]).argmax(1).cpu()
            verdicts[name] = best.masked_fill(best == len(attributes), OTHER)
        return verdicts


def save_judge(judge: Judge, path: Path) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in judge.state_dict().items()}
    write_atomically(path, save(tensors, {"ccr-judge": json.dumps(asdict(judge.config))}))


def load_judge(path: Path) -> Judge:
    if not path.is_file():
        raise BundleError(f"no judge at {path}; train one with ccr-train classifier")
    try:
        with safe_open(path, "pt") as file:
            judge = Judge(JudgeConfig(**json.loads((file.metadata() or {})["ccr-judge"])))
            judge.load_state_dict({name: file.get_tensor(name) for name in file.offset_keys()})
    except (SafetensorError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise BundleError(f"{path} is damaged, or is not a judge from ccr-train classifier") from error
    return channels_last(judge).eval()
