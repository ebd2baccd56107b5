"""The arithmetic between engines, in NumPy. It defines what the GPU kernels compute."""

import numpy as np

from ccr_runtime.errors import BackendError

NOT_FINITE = "the model produced a non-finite value; lower the strength or shorten the path"


def gate(attention: np.ndarray) -> np.ndarray:
    """1 - sigmoid(attention): how far the edit acts. The tanh form cannot overflow."""
    opening: np.ndarray = 0.5 - 0.5 * np.tanh(0.5 * attention.astype(np.float32, copy=False))
    return opening


def fuse(
    latent: np.ndarray, attention: np.ndarray, scale: np.ndarray, shift: np.ndarray, strength: float
) -> np.ndarray:
    """The attention-affine fusion, computed in FP32 and stored like the latent.

    At strength 1 this is the paper's sigmoid(m) * z + (1 - sigmoid(m)) * ((1 + a) * z + b).
    """
    with np.errstate(over="ignore", invalid="ignore"):  # reported once, by `check_finite`
        fused: np.ndarray = np.multiply(scale, latent, dtype=np.float32)
        fused += shift
        fused *= np.float32(strength) * gate(attention)
        fused += latent
        return fused.astype(latent.dtype, copy=False)


def check_finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise BackendError(NOT_FINITE)
    return values


def to_picture(faces: np.ndarray) -> np.ndarray:
    """uint8 N,H,W,3 -> float32 N,3,H,W in [-1, 1]."""
    picture = faces.transpose(0, 3, 1, 2).astype(np.float32, order="C")
    picture /= 127.5
    picture -= 1
    return picture


def to_levels(picture: np.ndarray) -> np.ndarray:
    """Float N,3,H,W in [-1, 1] -> float32 N,H,W,3 on the 0 to 255 scale, unclamped."""
    planes = np.add(check_finite(picture), 1, dtype=np.float32)
    planes *= 127.5
    return np.stack(list(planes.swapaxes(0, 1)), axis=-1)  # several times faster than a transposed copy


def to_faces(levels: np.ndarray) -> np.ndarray:
    faces: np.ndarray = np.rint(levels).clip(0, 255).astype(np.uint8)
    return faces


def psnr(levels: np.ndarray, expected: np.ndarray) -> float:
    """In dB, between pictures on the 0 to 255 scale, clamped as a viewer sees them."""
    error = np.clip(levels, 0, 255, dtype=np.float32) - np.clip(expected, 0, 255, dtype=np.float32)
    squared = float(np.mean(np.square(error)))
    return float(10 * np.log10(255**2 / squared)) if squared else float("inf")
