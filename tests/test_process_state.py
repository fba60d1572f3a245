"""Library calls leave the process as they found it."""

import subprocess
import sys
from importlib.util import find_spec

MODEL = """
from torch import nn
import layers

def build():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Dropout2d(0.3), layers.Late(), nn.Conv2d(8, 4, 1))
"""
LAYERS = """
from torch import nn

class Late(nn.Module):
    def forward(self, maps):
        import constants
        return constants.SCALE * maps
"""
PROGRAM = """
import ctypes, gc, importlib, logging, os, pkgutil, random, sys, threading, warnings
from concurrent.futures import ThreadPoolExecutor
import cv2, dubito, numpy as np, PIL.Image, timm, torch

# What other libraries do as they are imported is their own affair.
for module in pkgutil.walk_packages(dubito.__path__, "dubito."):
    if module.name.split(".")[1] in ("predictor", "exporting") or module.name.endswith("softmax_kernel"):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError:
            pass


def vmap_warns():
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.vmap(torch.histc)(torch.ones(2, 2))
    return bool(seen)


def maps_large_blocks():
    '''glibc marks a block that it has mapped. This one is never freed, since that would move the threshold.'''
    if not hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        return None
    libc.malloc.restype = ctypes.c_void_p
    return ctypes.c_size_t.from_address(libc.malloc(30 * 2**20) - 8).value & 2


def state():
    loggers = [each for each in logging.root.manager.loggerDict.values() if isinstance(each, logging.Logger)]
    with ThreadPoolExecutor(1) as new:
        cores = torch.get_num_threads(), new.submit(torch.get_num_threads).result(), cv2.getNumThreads()
    return {
        "allocator": maps_large_blocks(),
        "warnings": (list(warnings.filters), warnings.formatwarning, warnings.showwarning, vmap_warns()),
        "logging": (logging.root.level, logging.root.manager.disable, list(logging.root.handlers)),
        "loggers": {each.name: (each.level, list(each.handlers)) for each in loggers if each.level or each.handlers},
        "threads": (cores, threading.enumerate()),
        "imports": (list(sys.path), list(sys.meta_path), list(sys.argv)),
        "gc": (gc.isenabled(), gc.get_freeze_count()),
        "environment": (dict(os.environ), os.getcwd(), PIL.Image.MAX_IMAGE_PIXELS),
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "torch": (torch.is_grad_enabled(), torch.backends.mkldnn.enabled, torch.get_default_dtype()),
    }


def check(step):
    changed = {key: (before[key], now) for key, now in state().items() if now != before[key]}
    assert not changed, f"{step} changed {changed}"


torch.set_num_threads(2)
images, model = torch.randn(8, 3, 24, 32), torch.nn.Sequential(torch.nn.Dropout2d(0.2), torch.nn.Conv2d(3, 4, 1))
frames, before = [np.full((24, 32, 3), 100, np.uint8)] * 4, state()
predictor = dubito.wrap(model, "segmentation", samples=3)
check("wrap")
predictor(images)
check("a call")
predictor = dubito.load("model/net.py:build", task="segmentation", samples=3)
check("load")
predictor.fit([images], [-images])
check("fit")
list(predictor.stream(frames))
check("stream")
if "export" in sys.argv:
    dubito.export(predictor.unfitted(), "model.onnx", size=(24, 32))
    check("export")
"""


def test_wrap_call_load_fit_stream_and_export(tmp_path):
    (tmp_path / "model").mkdir()
    for name, code in {"net": MODEL, "layers": LAYERS, "constants": "SCALE = 2"}.items():
        (tmp_path / "model" / f"{name}.py").write_text(code)
    command = [sys.executable, "-c", PROGRAM, "export" if find_spec("onnxruntime") else ""]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
