"""Where a posterior's noise enters a model."""

from collections.abc import Sequence
from dataclasses import replace

from dubito.core.errors import ModelError
from dubito.core.protocols import Posterior, Site
from dubito.engines.forward import Forward
from dubito.engines.sites import find_sites
from dubito.posteriors.parts.masking import is_folded
from dubito.predictor.planner import on_one_image


class Placement:
    """``placed`` is ``posterior`` with its sites decided, on the first image of a batch or on the ``whole_batch``."""

    def __init__(self, forward: Forward, whole_batch: bool) -> None:
        def sites(candidate: Posterior) -> Sequence[Site]:
            each = replace(forward, posterior=candidate)
            return find_sites(each) if whole_batch else on_one_image(find_sites, each)

        self.posterior, self.placed = forward.posterior, forward.posterior.placed(forward.model, sites)
        self._is_folded: bool | None = None

    def applied_to(self, forward: Forward) -> Forward:
        """Images run one by one if the model folds windows or tokens into its batch axis at a site."""
        forward = replace(forward, posterior=self.placed)
        if len(forward.images) == 1 or forward.one_by_one or not self.placed.masks_values:
            return forward
        if self._is_folded is None:
            try:
                self._is_folded = any(is_folded(site.noise) for site in find_sites(forward.first_image()))
            except ModelError:
                self._is_folded = False
        return replace(forward, one_by_one=self._is_folded)
