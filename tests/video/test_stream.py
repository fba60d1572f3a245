import sys

import nets
import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
from torch.testing import assert_close

import dubito
from dubito import DubitoError
from dubito.data.render import render_drive
from dubito.data.video import VideoWriter
from dubito.signals.neighbourhood import Neighbourhood


@pytest.fixture(scope="module")
def drive():
    return list(render_drive(1, frames=12, size=(72, 96)))


@pytest.fixture
def frames(drive):
    return [frame.image for frame in drive]


@pytest.fixture
def predictor():
    return dubito.wrap(nets.segmenter(rate=0.25), "segmentation", samples=8)


def same(first, second):
    return first.probs.equal(second.probs) and first.epistemic.equal(second.epistemic)


def test_the_results_are_the_same_without_onnx_runtime(predictor, frames, monkeypatch):
    expected = [out.probs for out in predictor.stream(frames)]
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert_close([out.probs for out in predictor.stream(frames)], expected)


def test_a_still_scene_converges_on_all_the_draws(predictor, frames):
    *_, last = predictor.stream(frames[:1] * 40, smooth=dubito.Smoothing(0.95), samples=1)
    *_, one_draw = predictor.stream(frames[:1] * 2, smooth=dubito.Smoothing(0), samples=1)
    *_, expected = predictor.stream(frames[:1] * 2, smooth=dubito.Smoothing(0), samples=8)
    assert (last.probs - expected.probs).abs().mean() < (one_draw.probs - expected.probs).abs().mean() / 8
    assert last.epistemic.mean() == pytest.approx(expected.epistemic.mean().item(), rel=0.15)
    assert_close(last.total, torch.special.entr(last.probs).sum(1), atol=0.05, rtol=0)


def test_disagreement_between_frames_does_not_reach_the_risk(frames, quick_fits):
    """The plain model has no epistemic uncertainty on stills, so the risk has never seen any."""
    predictor, seen = dubito.wrap(nets.segmenter(), "segmentation", "none"), []
    images = torch.cat([predictor.prepare(frame) for frame in frames[:2]])
    predictor.calibrate([(images, predictor(images).labels)])

    class Spy(Neighbourhood):
        def risk_inputs(self, cells, evidence):
            seen.append(cells.entropies[:, 1].max())
            return super().risk_inputs(cells, evidence)

    *_, last = predictor.variant(signals=[Spy()]).stream(frames[:4])
    assert last.epistemic.max() > 0 and seen == [0] * 4


def test_cheap_draws_do_not_ripple_and_costly_ones_take_turns(predictor, frames):
    deep = dubito.wrap(nets.Custom(nets.reused_modules), "segmentation")
    cheap, costly = (list(each.stream(frames[:1] * 3, smooth=dubito.Smoothing(0))) for each in (predictor, deep))
    assert same(*cheap[1:]) and cheap[1].epistemic.mean() > 0
    assert not same(*costly[1:])


def test_overlapped_frames_come_in_order_even_before_a_failure(predictor, frames):
    threads, seen = torch.get_num_threads(), []
    with pytest.raises(DubitoError, match="shape"):
        seen.extend(predictor.stream([*frames, np.zeros(3)]))
    stream = predictor.start_stream()
    assert_close([out.probs for out in seen], [stream.push(frame).probs for frame in frames])
    assert torch.get_num_threads() == threads


def test_frames_with_no_usable_past_equal_predict(predictor, frames):
    elsewhere = next(render_drive(2, frames=1, size=(72, 96))).image
    timed = [
        (frames[0], 0),
        (frames[1], 0.1),
        (elsewhere, 0.2),
        (elsewhere[:60], 0.3),
        (elsewhere[:60], 1.3),
        (elsewhere[:60], 0),
    ]
    stream = predictor.start_stream()
    fresh = [same(stream.push(frame, time), predictor.predict(frame)) for frame, time in timed]
    assert fresh == [True, False, True, True, True, True]


def test_streams_own_their_state_and_earlier_results_stay(predictor, frames):
    alone, (first, second) = list(predictor.stream(frames, fps=15)), (predictor.start_stream(fps=15) for _ in range(2))
    buffer = frames[0].copy()
    for frame, backwards, expected in zip(frames, frames[::-1], alone, strict=True):
        second.push(backwards)
        buffer[:] = frame
        assert_close(first.push(buffer).probs, expected.probs)


def test_a_file_is_smoothed_by_its_own_times(predictor, frames, tmp_path):
    with VideoWriter(tmp_path / "slow.mp4", 1) as writer:
        for second, frame in enumerate(frames[:3]):
            writer.write(frame, second)
    pairs = zip(*(predictor.stream(tmp_path / "slow.mp4", smooth=name) for name in ("flow", "none")), strict=True)
    assert [same(*pair) for pair in pairs] == [True] * 3


def test_a_camera(predictor, frames, monkeypatch):
    class Camera:
        def __init__(self, number):
            self.left = [frame[..., ::-1] for frame in frames[:2]] if number == 0 else []

        def read(self):
            return (True, self.left.pop(0)) if self.left else (False, None)

        def release(self):
            released.append(self)

    released = []
    monkeypatch.setattr("cv2.VideoCapture", Camera)
    first, _ = predictor.stream(0)
    assert same(first, predictor.predict(frames[0])) and len(released) == 1
    with pytest.raises(DubitoError, match="Camera 1 gives no frames"):
        next(predictor.stream(1))


def test_padded_sizes_and_depth(frames):
    predictor = dubito.wrap(smp.FPN("resnet18", encoder_weights=None), "regression", samples=4)
    outs = list(predictor.stream([frames[0][:50, :75]] * 3))
    assert outs[2].mean.shape == (1, 1, 50, 75) and outs[2].epistemic.min() > 0
    assert (outs[2].mean - outs[0].mean).abs().mean() < outs[0].epistemic.sqrt().mean()


def test_classifiers_are_smoothed_only_on_request(frames):
    predictor = dubito.wrap(nets.classifier(), "classification")
    assert same(list(predictor.stream(frames[:3]))[2], predictor.predict(frames[2]))
    assert not same(list(predictor.stream(frames[:3], smooth="ema"))[2], predictor.predict(frames[2]))


def test_evaluate_smooths_clips_and_measures_flicker(predictor, drive):
    rng = np.random.default_rng(0)
    noisy = [(frame.image + rng.normal(0, 4, frame.image.shape)).clip(0, 255).astype(np.uint8) for frame in drive]
    batches = [(torch.cat([predictor.prepare(image) for image in noisy]), torch.zeros(12, 72, 96))]
    plain, smooth = (dubito.evaluate(predictor.plain(), batches, smooth=name, fps=15) for name in ("none", "flow"))
    assert 0 < smooth["flicker"] < 0.7 * plain["flicker"]
    assert "flicker" not in dubito.evaluate(predictor, batches)
    with pytest.raises(DubitoError, match="give its fps"):
        dubito.evaluate(predictor, batches, smooth="flow")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"smooth": "magic"}, "use one of"),
        ({"fps": 0}, "fps is 0"),
        ({"flow": lambda *_: np.zeros(3)}, "must give finite"),
    ],
)
def test_bad_options(predictor, frames, options, message):
    with pytest.raises(DubitoError, match=message):
        list(predictor.stream(frames[:2], **options))


def test_a_stream_follows_a_change_of_the_weights():
    model, frame = nets.segmenter(), np.full((24, 32, 3), 90, np.uint8)
    predictor = dubito.wrap(model, "segmentation", "none")
    stream = predictor.start_stream()
    before = [stream.push(frame) for _ in range(3)][-1]
    model[4].bias.data[0] += 5
    after = [stream.push(frame) for _ in range(3)][-1]
    torch.testing.assert_close(after.probs, predictor.predict(frame).probs, atol=1e-4, rtol=0)
    assert (after.probs - before.probs).max() > 0.3
