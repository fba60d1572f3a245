"""What every signal does, and that a new one needs only its class and its learner."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dubito
from dubito import signals
from dubito.calibration.risk import RiskSamples
from dubito.core.evidence import Cells, Evidence
from dubito.core.protocols import Signal
from dubito.core.records import record
from dubito.signals.learning import Learner


@record("test_brightness")
@dataclass(frozen=True)
class Brightness(Signal):
    """The third channel of the input, less its mean in training."""

    hooks: list
    mean: torch.Tensor

    name: ClassVar[str] = "brightness"

    def risk_inputs(self, cells, evidence):
        return {"brightness": cells.pooled(evidence.features[self.hooks[0]][:, 2:] - self.mean)}


class BrightnessLearner(Learner):
    means: ClassVar[list] = []

    def add(self, seen):
        self.means.append(seen.features[self.hooks[0]][:, 2].mean())

    def fitted(self, held_out):
        return Brightness(self.hooks[:1], torch.stack(self.means).mean())


def batches(seed):
    """The labels follow the first channel, but are wrong wherever the third, which the model ignores, is high."""
    images = torch.randn(24, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    images = images.repeat_interleave(4, 2).repeat_interleave(4, 3)
    return [(images, ((images[:, 0] > 0) ^ (images[:, 2] > 1)).long())]


def blind_model():
    model = nn.Sequential(nn.Conv2d(3, 2, 1, bias=False))
    model[0].weight.data = torch.tensor([[-1.0, 0, 0], [1, 0, 0]]).view(2, 3, 1, 1)
    return model


def test_a_new_signal_feeds_the_risk_and_is_saved(monkeypatch, tmp_path):
    def calibrated(**options):
        return dubito.wrap(blind_model(), "segmentation", "none").fit(batches(0), **options).calibrate(batches(1))

    without = calibrated(novelty=False)
    monkeypatch.setattr("dubito.predictor.fitting.LEARNERS", [BrightnessLearner])
    predictor, images = calibrated(), batches(2)[0][0]
    assert dubito.evaluate(without, batches(2))["auroc_risk"] < 0.65
    assert dubito.evaluate(predictor, batches(2))["auroc_risk"] > 0.9
    predictor.save(tmp_path)
    assert_close(dubito.load(tmp_path, blind_model())(images).risk, predictor(images).risk)
    with pytest.raises(dubito.DubitoError, match="features that this call did not give"):
        predictor.variant(signals=signals.UNFITTED)(images)


@pytest.mark.parametrize("size", [(32, 32), (30, 21)])
def test_each_signal_gives_finite_inputs_on_the_cells_of_its_own_image(size, quick_fits):
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 2, 1), nn.Upsample(scale_factor=4), nn.Conv2d(8, 3, 1)]
    images = torch.randn(8, 3, *size)
    predictor = dubito.wrap(nn.Sequential(*layers), "segmentation", samples=4).fit([images])
    assert len(predictor.signals) == len(signals.UNFITTED) + len(signals.LEARNERS)

    def inputs(signal, images):
        call = predictor.start(images)
        prediction, evidence = predictor.with_signals(call, predictor.summarise(call, predictor.draw(call)).result())
        return signal.risk_inputs(Cells(prediction, evidence), evidence)

    for signal in predictor.signals:
        together, alone = inputs(signal, images), inputs(signal, images[3:4])
        assert together and all(each.isfinite().all() for each in together.values())
        assert {each.shape[2:] for each in together.values()} <= {(1, 1), (-(-size[0] // 4), -(-size[1] // 4))}
        assert_close({name: each[3:4] for name, each in together.items()}, alone, atol=1e-2, rtol=1e-2)


def test_the_risk_does_not_follow_the_level_of_the_epistemic_uncertainty():
    """That level changes with the number of draws, though here it happens to tell the images with errors."""

    def prediction(level):
        probs, epistemic = (
            torch.tensor([0.8, 0.2]).view(1, 2, 1, 1).expand(4, 2, 32, 32),
            torch.full((4, 32, 32), level),
        )
        return dubito.ClassPrediction(probs=probs, aleatoric=0.5 - epistemic, epistemic=epistemic)

    samples = RiskSamples()
    for level, error_rate in ((0.01, 0.4), (0.03, 0.0)):
        samples.add(prediction(level), Evidence(), torch.rand(4, 32, 32) < error_rate, torch.ones(4, 32, 32).bool())
    risk = samples.fit()
    assert [risk(prediction(level), Evidence()).mean() for level in (0.01, 0.03)] == pytest.approx([0.2, 0.2], abs=0.08)
