"""The discriminator: one logit per attribute, plus a projection on labels that no edit may change."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccr_train.pairs import resized, widened

_WIDTHS = (1, 2, 4, 8, 12, 12)
_MAX_SHIFT, _MAX_TINT, _LOCAL_VIEWS = 0.08, 0.08, 0.75


def _leaky(x: Tensor) -> Tensor:
    return functional.leaky_relu(x, 0.2)


class Critic(nn.Module):
    def __init__(self, domains: Mapping[str, Sequence[str]], kept_labels: int, size: int, width: int) -> None:
        super().__init__()
        widths = [width * factor for factor in _WIDTHS]
        self.stem = nn.Conv2d(12, width, 3, padding=1)
        self.a = nn.ModuleList(nn.Conv2d(i, i, 3, padding=1) for i in widths[:-1])
        self.b = nn.ModuleList(nn.Conv2d(i, o, 3, padding=1) for i, o in pairwise(widths))
        self.skip = nn.ModuleList(nn.Conv2d(i, o, 1, bias=False) for i, o in pairwise(widths))
        self.fc = nn.Linear(widths[-1] * (size // 64) ** 2, 16 * width)
        ends = list(accumulate(map(len, domains.values()), initial=0))
        self.columns = {name: slice(*span) for name, span in zip(domains, pairwise(ends), strict=True)}
        self.heads = nn.Linear(16 * width, ends[-1] + kept_labels)
        self._attributes = ends[-1]

    def forward(self, pictures: Tensor, keep: Tensor) -> Tensor:
        """A logit for every attribute of every domain; `columns` says which are whose."""
        h = self.stem(functional.pixel_unshuffle(pictures, 2))
        for a, b, skip in zip(self.a, self.b, self.skip, strict=True):
            h = 0.7071 * (
                b(_leaky(functional.avg_pool2d(a(_leaky(h)), 2))) + skip(functional.avg_pool2d(h, 2))
            )
        logits: Tensor = self.heads(_leaky(self.fc(_leaky(h).flatten(1)))).float()
        projection = (logits[:, self._attributes :] * keep).sum(1, keepdim=True) / max(keep.shape[1], 1)
        return logits[:, : self._attributes] + projection


def critic_view(pictures: Tensor, region: Tensor | None, jitter: Tensor) -> Tensor:
    """A shifted, tinted picture, mostly cut down to the region's surroundings. `jitter` is N,6 in [0, 1)."""
    pictures = pictures.float() + (jitter[:, 2:5, None, None] - 0.5) * 2 * _MAX_TINT
    if region is not None:
        whole = jitter[:, 5, None, None, None] > _LOCAL_VIEWS
        pictures = pictures * torch.where(whole, 1.0, resized(widened(region, 3), pictures))
    # Whole pixels: interpolation would blur away what tells real from fake.
    side = pictures.shape[-1]
    shifts = ((jitter[:, :2, None] - 0.5) * _MAX_SHIFT * side).round().long()
    places = (torch.arange(side, device=pictures.device) + shifts).clamp(0, side - 1)
    pictures = pictures.gather(2, places[:, 0, None, :, None].expand_as(pictures))
    return pictures.gather(3, places[:, 1, None, None, :].expand_as(pictures))
