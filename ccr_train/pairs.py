"""Composites that show roughly what an edit should give. Pictures are N,3,H,W in [-1, 1]; masks N,1,h,w."""

import torch
from torch import Tensor
from torch.nn import functional

_SHADE_GAIN = 2.2  # a mean over faint and strong examples is fainter than a clear one


def resized(mask: Tensor, like: Tensor) -> Tensor:
    if mask.shape[-1] > like.shape[-1]:
        return functional.avg_pool2d(mask, mask.shape[-1] // like.shape[-1])
    return functional.interpolate(mask, like.shape[-2:], mode="bilinear")


def widened(mask: Tensor, cells: int) -> Tensor:
    return functional.max_pool2d(mask, 2 * cells + 1, 1, cells)


def _blurred(values: Tensor, cells: int) -> Tensor:
    return functional.avg_pool2d(values, 2 * cells + 1, 1, cells, count_include_pad=False)


def _mean(pictures: Tensor, mask: Tensor) -> Tensor:
    return (pictures * mask).sum((2, 3), keepdim=True) / (mask.sum((2, 3), keepdim=True) + 1e-3)


def paste(pictures: Tensor, mask: Tensor, donors: Tensor) -> Tensor:
    """The donor inside the mask, shifted in colour so that it meets the face at the mask's edge."""
    edge = widened(mask, 1) * widened(1 - mask, 1)
    gap = resized(pictures - donors, mask)
    reach = mask.shape[-1] // 10
    nearby = _blurred(_blurred(gap * edge, reach), reach) + 1e-3 * _mean(gap, edge)
    shift = nearby / (_blurred(_blurred(edge, reach), reach) + 1e-3)
    matched = donors + resized(shift, pictures)
    return torch.lerp(pictures, matched.clamp(-1, 1), resized(_blurred(mask, 1), pictures))


def shade(pictures: Tensor, mask: Tensor, typical_source: Tensor, typical_target: Tensor) -> Tensor:
    """Lighten and darken the face as one attribute's mean face differs from the other's. Its detail stays."""
    difference = ((typical_target + 1.1) / (typical_source + 1.1)).log()
    difference = difference - _mean(resized(difference, mask), widened(mask, 2) - mask)
    difference = torch.minimum(_SHADE_GAIN * difference, difference)  # stronger lightening would glow
    gain = torch.exp(difference * resized(_blurred(mask, 1), pictures))
    return ((pictures + 1) * gain - 1).clamp(-1, 1)


def recolour(pictures: Tensor, mask: Tensor, donors: Tensor, donor_mask: Tensor) -> Tensor:
    """The masked part in the donor's mean colour. A gamma curve keeps its highlights and its texture."""
    mask, donor_mask = _blurred(mask, 1), _blurred(donor_mask, 1)
    levels = ((pictures + 1) / 2).clamp(0.004, 0.996)
    # High powers keep the uncertain rim of each mask out of the means.
    wanted = _mean(resized((donors + 1) / 2, mask), donor_mask**4).clamp(0.02, 0.98)
    small, gamma = resized(levels, mask), torch.ones_like(wanted)
    for _ in range(3):
        gamma = gamma * wanted.log() / _mean(small**gamma, mask**4).clamp(0.02, 0.98).log()
    has_colour = donor_mask.mean((2, 3), keepdim=True) > 0.005
    change = 2 * (levels ** gamma.clamp(0.15, 6) - levels)
    return pictures + resized(mask * has_colour, pictures) * change
