"""A plan is settled once for each input shape, and at the least cost in passes."""

import ast
import graphlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dubito


class Skipping(nn.Module):
    """It takes only sides that are multiples of ``stride``."""

    def __init__(self, stride):
        super().__init__()
        self.head, self.stride = nn.Conv2d(3, 2, 1), stride

    def forward(self, images):
        return self.head(images + F.interpolate(F.avg_pool2d(images, self.stride), scale_factor=self.stride))


def sizes_run(predictor, *size):
    sizes = []
    with predictor.model.register_forward_pre_hook(lambda _, given: sizes.append(tuple(given[0].shape[2:]))):
        assert predictor(torch.randn(1, 3, *size)).map_size == size
    return sizes


def test_a_known_shape_costs_one_pass():
    predictor = dubito.wrap(Skipping(16), "segmentation", "none")
    assert sizes_run(predictor, 40, 50)[:2] == [(40, 50), (64, 64)]
    assert sizes_run(predictor, 40, 50) == [(64, 64)]
    assert sizes_run(predictor, 41, 50) == [(41, 50), (64, 64)]
    assert set(sizes_run(predictor, 48, 16)) == {(48, 16)}


@pytest.mark.parametrize(("stride", "last"), [(1, [(203, 171)]), (2, [(203, 171), (224, 192)])])
def test_new_sizes_are_tried_only_on_a_model_that_may_need_padding(stride, last):
    predictor = dubito.wrap(Skipping(stride), "segmentation", "none")
    sizes_run(predictor, 200, 180), sizes_run(predictor, 201, 170)
    assert sizes_run(predictor, 203, 171) == last


def test_the_predictors_modules_import_no_cycle_even_for_types():
    folder, imports = Path(dubito.__file__).parent / "predictor", {}
    for file in folder.glob("*.py"):
        modules = [each.module for each in ast.walk(ast.parse(file.read_text())) if isinstance(each, ast.ImportFrom)]
        assert "dubito.predictor" not in modules
        imports[f"dubito.predictor.{file.stem}"] = modules
    assert "dubito.predictor.pipeline" in list(graphlib.TopologicalSorter(imports).static_order())
