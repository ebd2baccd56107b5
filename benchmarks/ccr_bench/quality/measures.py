"""The paper's twelve measures of how alike two pictures are, each from torchmetrics or piq."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ccr_runtime.errors import first_line
from ccr_train.data.pictures import Pixels

Function = Callable[[Tensor, Tensor], Tensor]
"""One picture and its reference, 1,3,H,W in [0, 1] -> their score."""

MAX_PSNR_DB = 100.0  # for equal pictures, whose PSNR is infinite


@dataclass(frozen=True)
class Measure:
    better: str
    load: Callable[[], Function]
    downloads_weights: bool = False


def _function(module: str, name: str, **settings: Any) -> Callable[[], Function]:
    return lambda: partial(getattr(import_module(module), name), **settings)


def _on_levels(module: str, name: str, **settings: Any) -> Function:
    """For the measures that are defined on the 0 to 255 scale."""
    function = _function(f"torchmetrics.functional.{module}", name, **settings)()
    return lambda picture, reference: function(picture * 255, reference * 255)


def _psnr() -> Function:
    psnr = _image("peak_signal_noise_ratio", data_range=1.0)()
    return lambda picture, reference: psnr(picture, reference).clamp(max=MAX_PSNR_DB)


def _lpips() -> Function:
    from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

    return LearnedPerceptualImagePatchSimilarity("alex", normalize=True)


def _dists() -> Function:
    # The public function would load VGG-16 anew for every picture.
    from torchmetrics.functional.image.dists import DISTSNetwork

    return DISTSNetwork()


_image = partial(_function, "torchmetrics.functional.image")
MEASURES = {
    "MSE": Measure("lower", partial(_on_levels, "regression", "mean_squared_error")),
    "RMSE": Measure("lower", partial(_on_levels, "regression", "mean_squared_error", squared=False)),
    "PSNR": Measure("higher", _psnr),
    "UQI": Measure("higher", _image("universal_image_quality_index")),
    "SSIM": Measure("higher", _image("structural_similarity_index_measure", data_range=1.0)),
    "MS-SSIM": Measure("higher", _image("multiscale_structural_similarity_index_measure", data_range=1.0)),
    "VSI": Measure("higher", _function("piq", "vsi")),
    "VIF": Measure("higher", partial(_on_levels, "image", "visual_information_fidelity")),
    "FSIM": Measure("higher", _function("piq", "fsim")),
    "GMSD": Measure("lower", _function("piq", "gmsd")),
    "LPIPS": Measure("lower", _lpips, downloads_weights=True),
    "DISTS": Measure("lower", _dists, downloads_weights=True),
}


class Similarity:
    """Running means of the chosen measures, for several named comparisons."""

    def __init__(self, names: Sequence[str], offline: bool) -> None:
        self._names = names
        self._functions: dict[str, Function] = {}
        self._unavailable: dict[str, str] = {}
        self._scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for name in names:
            if offline and MEASURES[name].downloads_weights:
                self._unavailable[name] = "needs downloaded weights, and --offline was given"
                continue
            try:
                self._functions[name] = MEASURES[name].load()
            except ImportError:
                self._unavailable[name] = "needs the 'measures' extra"
            except (OSError, RuntimeError) as error:  # no network, or a torchvision built for another torch
                self._unavailable[name] = f"cannot be loaded ({first_line(error)})"

    @torch.no_grad()
    def add(self, comparison: str, pictures: Pixels, references: Pixels) -> None:
        for pair in zip(pictures, references, strict=True):
            picture, reference = (torch.tensor(p).permute(2, 0, 1)[None].contiguous() / 255 for p in pair)
            for name, function in list(self._functions.items()):
                try:
                    score = float(function(picture, reference))
                except (AssertionError, ValueError) as error:  # the picture is too small for its scales
                    self._unavailable[name] = first_line(error)
                    del self._functions[name]
                else:
                    self._scores[name][comparison].append(score)

    def summary(self) -> dict[str, dict[str, Any]]:
        """A score that is undefined for a picture, as VIF is for a flat one, stays out of the mean."""
        summary: dict[str, dict[str, Any]] = {}
        for name in self._names:
            means = {key: torch.tensor(each).nanmean() for key, each in self._scores[name].items()}
            values = {key: float(mean) if mean.isfinite() else None for key, mean in means.items()}
            result = (
                {"unavailable": self._unavailable[name]} if name in self._unavailable else {"values": values}
            )
            summary[name] = {"better": MEASURES[name].better, **result}
        return summary
