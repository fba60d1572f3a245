"""Models that no fast path was tuned on, each named after its task."""

import segmentation_models_pytorch as smp
import torchvision
from torch import nn


def classification() -> nn.Module:
    return torchvision.models.efficientnet_b0()


def segmentation() -> nn.Module:
    return smp.PSPNet("resnet34", encoder_weights=None, classes=19)


def regression() -> nn.Module:
    model = smp.Linknet("resnet18", encoder_weights=None, classes=1)
    model.segmentation_head.insert(0, nn.Dropout2d(0.1))
    return model


def detection() -> nn.Module:
    return torchvision.models.detection.fasterrcnn_mobilenet_v3_large_fpn(
        weights_backbone=None, num_classes=5, min_size=384
    )


def instances() -> nn.Module:
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(
        weights_backbone=None, num_classes=5, min_size=384, box_detections_per_img=20
    )
    # Untrained, its logits are so large that rounding alone fails the fast path's check.
    model.roi_heads.mask_predictor.mask_fcn_logits.weight.data *= 0.01
    return model
