"""The matchers of `torchvision.models.detection`."""

from torch import Tensor

import tkernels
from tkernels.ops.matching.checks import thresholds


class Matcher:
    """Maps qualities `[..., G, A]` to each anchor's box; -1 below both thresholds, -2 between.

    Unlike torchvision's, it never matches NaN, and with no boxes it gives -1 rather than an error.

    Args:
        force_above: A low-quality match must be above this, so a box that overlaps nothing gets no
            anchor. With `-math.inf` it claims them all, as in torchvision.

    >>> matcher = tkernels.compat.torchvision.Matcher(0.5, 0.4, allow_low_quality_matches=True)
    >>> matcher(torch.tensor([[0.3, 0.1, 0.0], [0.0, 0.45, 0.9]]))
    tensor([ 0, -2,  1])
    """

    BELOW_LOW_THRESHOLD = -1
    BETWEEN_THRESHOLDS = -2

    def __init__(
        self,
        high_threshold: float,
        low_threshold: float,
        allow_low_quality_matches: bool = False,
        *,
        force_above: float = 0.0,
    ) -> None:
        self.high_threshold, self.low_threshold, self.force_above = thresholds(
            type(self).__name__, high_threshold, low_threshold, force_above
        )
        self.allow_low_quality_matches = allow_low_quality_matches

    def __call__(self, match_quality_matrix: Tensor) -> Tensor:
        return tkernels.argmax_match(
            match_quality_matrix,
            self.high_threshold,
            self.low_threshold,
            force=self.force,
            force_above=self.force_above,
        ).indices

    @property
    def force(self) -> str:
        """The rule of `argmax_match` that this is."""
        return "ties" if self.allow_low_quality_matches else "none"


class SSDMatcher(Matcher):
    """One threshold, and then each box takes its best anchor. The last box wins a collision."""

    def __init__(self, threshold: float, *, force_above: float = 0.0) -> None:
        super().__init__(threshold, threshold, force_above=force_above)

    @property
    def force(self) -> str:
        return "best"
