"""How much a prediction changes from frame to frame, beyond the motion of the scene."""

from torch import Tensor

from dubito.video.motion import Motion

# Pixels that the flow explains this well, on the 0..255 scale, show the same thing in both frames.
_SAME_POINT = 10


class Flicker:
    """The share of tracked pixels whose label changes, or for regression their mean absolute change."""

    def __init__(self) -> None:
        self.change, self.pixels = 0.0, 0
        self._previous: Tensor | None = None

    def merge(self, other: "Flicker") -> None:
        self.change, self.pixels = self.change + other.change, self.pixels + other.pixels

    def add(self, answers: Tensor, motion: Motion | None) -> None:
        """One frame's labels or real values. ``motion`` leads back to the frame before, or is None."""
        now, is_classes = answers.reshape(1, -1, *answers.shape[-2:]).float(), not answers.is_floating_point()
        before, self._previous = self._previous, now
        if motion is None or before is None or before.shape != now.shape:
            return
        tracked = motion.inside(now) & (motion.difference(now) < _SAME_POINT)
        change = (now - motion.warp(before, "nearest" if is_classes else "bilinear")).abs_()
        self.change += float(((change.clamp_(max=1) if is_classes else change).mean(1, keepdim=True) * tracked).sum())
        self.pixels += int(tracked.sum())
