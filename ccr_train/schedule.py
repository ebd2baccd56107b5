"""How far a stretch of training has come, by steps or by the clock, and the learning rate there."""

from dataclasses import dataclass

_RAMP_STEPS = 20
_DECAY_SHARE = 0.4
_FINAL_RATE = 0.02


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever limit comes first."""

    steps: int
    seconds: float | None = None

    def used(self, steps: int, seconds: float) -> float:
        return max(steps / self.steps, seconds / self.seconds if self.seconds else 0.0)


def rate_factor(step: int, used: float) -> float:
    """A short ramp while Adam's moments settle, a plateau, then a linear decay."""
    return min((step + 1) / _RAMP_STEPS, 1.0) * min(max((1 - used) / _DECAY_SHARE, _FINAL_RATE), 1.0)
