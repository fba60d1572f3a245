"""torchvision's Mask R-CNN on MobileNetV3, trained on nuclei for 500 steps in a plain loop, then wrapped as it is."""

import time

import timm
import torch
from torch import nn
from torchvision.models.detection import MaskRCNN, faster_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork

import dubito
from dubito.core.objects import Objects
from dubito.data.loader import SplitLoader
from experiments.common import OBJECT_COLUMNS, Table, as_measured, split_of

WIDTH, STEPS, CROP = 64, 500, 160


class Backbone(nn.Module):
    out_channels = WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.body = timm.create_model("mobilenetv3_large_100.ra_in1k", True, features_only=True, out_indices=(1, 2, 3))
        self.pyramid = FeaturePyramidNetwork(self.body.feature_info.channels(), WIDTH)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.pyramid({str(level): maps for level, maps in enumerate(self.body(images))})


def view(example) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    top, left = torch.randint(256 - CROP, [2]).tolist()
    image, ids = (
        torch.from_numpy(each[top : top + CROP, left : left + CROP].copy()) for each in (example.image, example.target)
    )
    objects = Objects.from_ids(ids, label=1)
    return image.permute(2, 0, 1) / 255, {
        "boxes": objects.boxes,
        "labels": objects.labels,
        "masks": objects.masks.byte(),
    }


def trained() -> nn.Module:
    model = MaskRCNN(
        Backbone(),
        min_size=CROP,
        rpn_anchor_generator=AnchorGenerator(((8, 14), (22, 32), (48, 72)), ((1.0,),) * 3),
        rpn_post_nms_top_n_train=300,
        rpn_post_nms_top_n_test=600,
        box_head=faster_rcnn.TwoMLPHead(WIDTH * 49, 256),
        box_predictor=faster_rcnn.FastRCNNPredictor(256, 2),
        box_batch_size_per_image=64,
        box_nms_thresh=0.3,
        box_detections_per_img=300,
        mask_head=mask_rcnn.MaskRCNNHeads(WIDTH, (32, 32), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(32, 32, 2),
    )
    examples, optimizer = list(split_of("nuclei", "train")), torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, STEPS, pct_start=0.1)
    for picked in torch.randint(len(examples), (STEPS, 4)):
        optimizer.zero_grad()
        sum(model(*zip(*(view(examples[index]) for index in picked), strict=True)).values()).backward()
        optimizer.step()
        schedule.step()
    model.transform.min_size = (256,)
    return model.eval()


if __name__ == "__main__":
    torch.manual_seed(0)
    p = dubito.wrap(trained(), samples=20)
    test, table = list(SplitLoader(split_of("nuclei", "test"), p.prepare)), Table("Nuclei test, masks", OBJECT_COLUMNS)
    table.add("Plain", dubito.evaluate(as_measured(p.plain()), test))
    table.add("20 draws", dubito.evaluate(as_measured(p), test))
    images, table = [batch.images[:1] for batch in test[::4]], Table("An image", ["seconds"])
    loop = dubito.wrap(p.model, samples=20, runner="plain")
    for name, work in (
        ("One plain pass", torch.no_grad()(p.model)),
        ("20 draws", p),
        ("20 draws by the plain loop", loop),
    ):
        start, _ = time.process_time(), [work(each) for each in images]
        table.add(name, {"seconds": (time.process_time() - start) / len(images)})
