"""Detectors, and the tools for their objects."""

import pytest
import torch
from devices.samples import PHOTO, always, same_weights

import dubito
from dubito import objects
from dubito.models.votes import instances_from_votes

IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
DETECTORS = ["faster r-cnn", "mask r-cnn", "retinanet", "fcos", "ssd", "detr", "conditional detr", "yolo", "embeddings"]


def detector(name, device):
    from objects.test_detectors import MODELS

    create, options = MODELS[name]
    with same_weights():
        return dubito.wrap(create().eval(), device=device, samples=3, **options)


@pytest.mark.parametrize("name", always([*DETECTORS, "finished"], "mask r-cnn"))
def test_a_detector(agrees, name):
    def case(device):
        p = detector(name, device)
        out = p(IMAGES)
        truth = [{"boxes": out[n].boxes[:3].cpu() + 0.1, "labels": out[n].labels[:3].cpu()} for n in range(2)]
        results = [out.boxes, out.probs, objects.open_set(PHOTO, p.predict(PHOTO), steps=2).energy]
        if out.mask_patches is not None:
            results += [objects.instance_map(out[0]).bool().float().mean(), objects.mask_entropy(out[0]).mean()]
            results += [len(objects.likely_mistakes(out[0])), out.masks.mean()]
        if len(out.boxes):
            p.fit([(1 - IMAGES, truth)]).calibrate([(IMAGES, truth)] * 5)
        return [*results, *out.image_scores().values(), dubito.evaluate(p, [(IMAGES, truth)])["pdq"]]

    agrees(case, 0.01)


def test_a_scene_model_is_fitted_and_smooths(agrees):
    def case(device):
        scenes = [torch.tensor(each, device=device) for each in ([1, 1, 2], [1, 2])]
        probs = torch.tensor([[0.1, 0.6, 0.3], [0.1, 0.5, 0.4]], device=device)
        crf = objects.SceneCRF(objects.cooccurrence(scenes, 3)).fitted([(probs, scenes[1])])
        smoothed = crf.smoothed(detector("faster r-cnn", device)(IMAGES[:1]))
        return [crf.pair_weight, crf.marginals(probs), crf.marginals(probs.repeat(6, 1)), smoothed.probs]

    agrees(case)


def test_votes(agrees):
    def case(device):
        offsets = torch.zeros(2, 8, 8, device=device)
        return instances_from_votes(offsets, offsets[0] == 0)

    agrees(case)
