"""The cache of graphs, and the process that makes them."""

import os

import pytest
import torch
from torch.testing import assert_close

from dubito.engines import onnx_graphs, onnx_process
from dubito.engines.frozen import Session
from dubito.engines.onnx_graphs import to_onnx
from dubito.engines.onnx_process import Unconvertible
from dubito.engines.parts import Part
from dubito.engines.tape import Slot, Step

pytest.importorskip("onnxruntime")
aten = torch.ops.aten


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DUBITO_CACHE", str(tmp_path))
    return tmp_path / "graphs"


@pytest.fixture
def conversions(folder, monkeypatch):
    programs = []
    monkeypatch.setattr(onnx_graphs, "exported", lambda program: programs.append(program) or b"graph")
    return programs


def part(weights, op=aten.add.Tensor, **options):
    given, made = Slot(weights.shape), Slot(weights.shape)
    return Part([given], [Step(op, [given, Slot(weights.shape, constant=weights)], options, [made])], [made])


def run(part, values):
    return Session(part)({part.inputs[0]: values})[part.outputs[0]]


def test_one_graph_serves_any_weights_and_holds_none(folder):
    for weights in torch.randn(2, 5000):
        assert_close(run(part(weights), torch.ones(5000)), weights + 1)
    assert [each.stat().st_size < 2000 for each in folder.iterdir()] == [True]


def test_all_else_makes_a_new_graph(conversions, monkeypatch):
    ones = torch.ones(3)
    for each in [part(ones), part(torch.ones(4)), part(ones.long()), part(ones, alpha=2), part(ones, aten.sub.Tensor)]:
        to_onnx(each), to_onnx(each)
    monkeypatch.setattr(onnx_graphs, "_tools", lambda: b"another release")
    to_onnx(part(ones))
    assert len(conversions) == 6


def test_a_damaged_file_is_made_again(conversions, folder):
    to_onnx(part(torch.ones(3)))
    (file,) = folder.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert to_onnx(part(torch.ones(3)))[0] == b"graph" and len(conversions) == 2


def test_the_least_used_graph_makes_room(conversions, folder, monkeypatch):
    monkeypatch.setattr(onnx_graphs, "_CACHE_BYTES", 80)  # two files
    for length in (1, 2, 1, 3, 1):
        to_onnx(part(torch.ones(length)))
        for each in folder.iterdir():
            os.utime(each, (0, each.stat().st_mtime - 10))
    assert len(conversions) == 3 and len(list(folder.iterdir())) == 2


def test_a_cache_that_cannot_be_written_is_done_without(conversions, folder):
    folder.write_text("a file")
    assert to_onnx(part(torch.ones(3)))[0] == b"graph"


def test_the_exporter_gives_its_reason_and_is_started_again_after_it_has_ended(folder):
    with pytest.raises(Unconvertible, match="igamma"):
        to_onnx(part(torch.ones(3), aten.igamma.default))
    onnx_process._EXPORTERS[os.getpid()].kill()
    assert run(part(torch.ones(1), alpha=2), torch.ones(1)).item() == 3


def test_the_exporter_starts_early_only_before_the_cache_is_first_used(folder, monkeypatch):
    starts = []
    monkeypatch.setattr(onnx_process, "_exporter", lambda: starts.append(True))
    for _ in range(2):
        onnx_process.start_if_never_used()
    assert len(starts) == 1
