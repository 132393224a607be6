#!/usr/bin/env python3
"""Export a tiny torchvision Faster R-CNN, with random weights and an image of any size. It needs torchvision.

export_detector.py MODEL.onnx
"""

from __future__ import annotations

import sys

import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

CHANNELS, POOLED, WIDTH, CLASSES = 16, 3, 32, 4


def main() -> None:
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3, stride=2, padding=1),
        torch.nn.ReLU(),
        torch.nn.Conv2d(8, CHANNELS, 3, stride=4, padding=1),
        torch.nn.ReLU(),
    )
    backbone.out_channels = CHANNELS
    model = FasterRCNN(
        backbone,
        min_size=64,
        max_size=96,
        rpn_anchor_generator=AnchorGenerator(sizes=((16, 32),), aspect_ratios=((0.5, 1.0, 2.0),)),
        rpn_pre_nms_top_n_test=100,
        rpn_post_nms_top_n_test=20,
        box_roi_pool=MultiScaleRoIAlign(["0"], POOLED, sampling_ratio=2),
        box_head=TwoMLPHead(CHANNELS * POOLED**2, WIDTH),
        box_predictor=FastRCNNPredictor(WIDTH, CLASSES),
    )
    axes = {"image": {1: "height", 2: "width"}, "boxes": {0: "found"}, "labels": {0: "found"}, "scores": {0: "found"}}
    torch.onnx.export(
        model.eval(), ([torch.rand(3, 60, 80)],), sys.argv[1], input_names=["image"],
        output_names=["boxes", "labels", "scores"], dynamic_axes=axes, opset_version=17, dynamo=False,
    )  # fmt: skip


if __name__ == "__main__":
    main()
