"""Makes folders.tar.xz: small folders as release 0.1.0 (commit 65af830) saved them, with the outputs that it gave.

Run it with that release and transformers 5.2.0, whose modules have other names than later ones:

    PYTHONPATH=release/src:transformers-5.2.0 python tests/predictor/first_release/make.py
"""

import tarfile
import tempfile
from dataclasses import fields
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import dubito
from dubito import models

ARCHIVE = Path(__file__).with_name("folders.tar.xz")
_PERIOD = 211


def dense(outputs=3, convolution=nn.Conv2d):
    return nn.Sequential(
        convolution(3, 6, 3, 2, 1), nn.ReLU(), convolution(6, 6, 3, 2, 1), nn.ReLU(), convolution(6, outputs, 1)
    )


def pooling(outputs=3):
    return nn.Sequential(*dense(6), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(6, outputs))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pooling(), pooling()

    def forward(self, images):
        return self.first(images), self.second(images)


def _timm():
    import timm

    return timm.create_model("test_efficientnet", num_classes=3, drop_rate=0.2)


def _smp():
    import segmentation_models_pytorch as smp

    return smp.Unet("tu-test_efficientnet", encoder_weights=None, decoder_channels=[4] * 5, classes=3)


def _transformers(name, **options):
    import transformers

    kind = getattr(transformers, name)
    if "Detr" in name:
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1], "out_features": ["stage2"]}
        options["backbone_config"] = transformers.ResNetConfig(**sizes)
    return kind(kind.config_class(num_labels=3, **options))


_TOKENS = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_DINO = _TOKENS | {"mlp_ratio": 2, "use_swiglu_ffn": True, "layer_norm_eps": 1e-6, "qkv_bias": True}
_DETR = {"d_model": 32, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "decoder_layers": 2}


def _vit():
    return _transformers("ViTForImageClassification", intermediate_size=8, **_TOKENS)


def _segformer():
    sizes = {"depths": [1] * 4, "hidden_sizes": [4, 4, 10, 8], "sr_ratios": [2, 2, 1, 1], "decoder_hidden_size": 8}
    return _transformers("SegformerForSemanticSegmentation", **sizes)


def _swin():
    sizes = {"image_size": 32, "embed_dim": 4, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2}
    return _transformers("SwinForImageClassification", **sizes)


CLASSES, MAPS, VALUES = ({"task": task} for task in ("classification", "segmentation", "regression"))
_FEW = {"steps": 12, "members": 3}
# The models that dubito cannot build, which opening the folder needs too, with their options.
HOME_MADE = {
    "classification": (pooling, CLASSES | {"class_names": list("abc"), "size": (32, 32)}),
    "segmentation": (dense, MAPS | {"palette": [(0, 0, 0), (9, 9, 9), (255, 0, 0)]}),
    "one logit": (lambda: dense(1), MAPS),
    "probs": (lambda: nn.Sequential(*dense(), nn.Softmax(1)), MAPS | {"outputs": "probs"}),
    "sigmoid": (lambda: nn.Sequential(*pooling(1), nn.Sigmoid()), CLASSES),
    "two heads": (TwoHeads, CLASSES),
    "noisy logits": (lambda: pooling(6), CLASSES | {"outputs": "logits_log_var"}),
    "regression": (lambda: pooling(2), VALUES),
    "depth": (lambda: dense(2), VALUES | {"outputs": "mean_log_var"}),
    "volumes": (lambda: dense(3, nn.Conv3d), MAPS),
    "tiles": (dense, MAPS | {"tile": (24, 24)}),
    "half": (dense, MAPS | {"method": "laplace"}),
    "list": (lambda: [dense(), dense()], MAPS),
    "concrete": (dense, MAPS | {"method": "concrete", "steps": 10}),
    "ensemble": (pooling, CLASSES | {"method": "ensemble"} | _FEW),
    "bootstrap": (dense, MAPS | {"method": "bootstrap"} | _FEW),
    "sgld": (pooling, CLASSES | {"method": "sgld"} | _FEW),
    "hmc": (pooling, CLASSES | {"method": "hmc", "where": "head", "steps": 8, "leapfrogs": 3, "chains": 2}),
    "bbb": (dense, MAPS | {"method": "bbb", "steps": 10}),
    "laplace": (pooling, CLASSES | {"method": "laplace"}),
    "laplace draws": (dense, MAPS | {"method": "laplace", "where": "all"}),
    "distill": (dense, MAPS | {"method": "distill", "steps": 10, "width": 4}),
    "auto": (pooling, CLASSES | {"method": "auto", "methods": ["laplace", "dropout"]}),
}
BUILT = {
    "timm": (_timm, {}),
    "smp": (_smp, {}),
    "yolo": (lambda: models.GaussianYOLO("test_efficientnet", 2, width=8), {"min_score": 5e-4, "max_objects": 3}),
    "instances": (lambda: models.EmbeddingFPN("test_efficientnet", width=8, detail=4), {"method": "dropout"}),
    "vae": (lambda: models.VAE((3, 32, 32), 2, 8), {}),
    "vit": (_vit, {"method": "laplace", "where": ["vit.encoder.layer.1.output", "classifier"]}),
    "vit sites": (_vit, {"where": ["vit.encoder.layer.*.intermediate.dense"]}),
    "segformer": (_segformer, {"method": "bbb", "where": "all", "steps": 3}),
    "segformer list": (lambda: [_segformer(), _segformer()], {}),
    "swin": (_swin, {}),
    "dinov2 encoder": (lambda: models.LightFPN(_DINO, 3, width=8), {}),
    "detr": (lambda: _transformers("DetrForObjectDetection", num_queries=4, **_DETR), {}),
}
# Their features are wide, so novelty would make the archive large.
_WITHOUT_NOVELTY = ("timm", "yolo", "instances", "vae")


def outputs_of(predictor, images):
    out = predictor(images)
    values = {each.name: getattr(out, each.name) for each in fields(out) if each.name != "clues"}
    return {name: value.contiguous().clone() for name, value in values.items() if isinstance(value, torch.Tensor)}


def _compressible(model):
    """Weights that repeat take little room in the archive."""
    for each in nn.ModuleList(model if isinstance(model, list) else [model]).parameters():
        if each.ndim > 1:
            values = (torch.randn(_PERIOD) * each[0].numel() ** -0.5).half().float()
            each.data = values.repeat(each.numel() // _PERIOD + 1)[: each.numel()].view_as(each).clone()
    return model


def _batches(predictor, axes):
    """Smooth images, with targets near what the model says."""
    images = F.interpolate(torch.randn(24, 3, *[4] * axes), [32 if axes == 2 else 8] * axes, mode="nearest")
    if predictor.task.name in ("detection", "instances"):
        found = predictor.plain()(images)
        targets = [{"boxes": found[n].boxes[:2] + 0.2, "labels": found[n].labels[:2]} for n in range(len(images))]
        return [(images, targets)]
    out = predictor.plain()(images)
    if predictor.task.name == "regression":
        return [(images, out.mean + 0.1 * torch.randn_like(out.mean))]
    targets = (out.probs.log() + 0.3 * torch.randn_like(out.probs)).argmax(1)
    return list(zip(images.split(12), targets.split(12), strict=True))


def main():
    with tempfile.TemporaryDirectory() as root, tarfile.open(ARCHIVE, "w:xz") as archive:
        for name, (create, options) in (HOME_MADE | BUILT).items():
            torch.manual_seed(0)
            predictor = dubito.wrap(_compressible(create()), samples=4, **options)
            train, val = (_batches(predictor, 3 if name == "volumes" else 2) for _ in range(2))
            predictor.fit(train, val, novelty=name not in _WITHOUT_NOVELTY)
            if name != "instances":
                predictor.calibrate(val)
            predictor.save(folder := Path(root, name), half=name == "half")
            images = val[0][0][:1].clone()
            outputs = outputs_of(dubito.load(folder, create() if name in HOME_MADE else None), images)
            safetensors.torch.save_file(outputs | {"input": images}, folder / "outputs.safetensors")
            archive.add(folder, name)


if __name__ == "__main__":
    main()
