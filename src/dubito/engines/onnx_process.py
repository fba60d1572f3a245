"""The process in which torch's ONNX exporter runs. This module imports no torch, so a command can start it first."""

import atexit
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from dubito.core.errors import DubitoError

_EXPORTERS: dict[int, subprocess.Popen[bytes]] = {}  # by our process id, since a forked child must not share one


class Unconvertible(DubitoError):
    """The message is the exporter's reason."""


def cache_folder() -> Path:
    if own := os.environ.get("DUBITO_CACHE"):
        return Path(own, "graphs")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dubito", "graphs")  # noqa: PTH111


def start_if_never_used() -> None:
    """A machine's first long job has no cached graph, so the exporter may as well import torch while the job does."""
    with suppress(OSError):
        cache_folder().mkdir(mode=0o700, parents=True)
        _exporter()


def exported(program: object) -> bytes:
    for _ in range(2):  # the exporter from an earlier request may have ended since
        exporter = _exporter()
        assert exporter.stdin and exporter.stdout
        try:
            pickle.dump(program, exporter.stdin)
            exporter.stdin.flush()
            answer = pickle.load(exporter.stdout)
        except BaseException as error:
            _stop_exporter()  # also after an interrupt, or its answer would be taken for that of the next request
            if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                continue
            raise
        if isinstance(answer, str):
            raise Unconvertible(answer)
        return answer
    raise Unconvertible(f"python -m dubito.engines.onnx_exporter ended with status {exporter.returncode}")


@atexit.register
def _stop_exporter() -> None:
    if exporter := _EXPORTERS.pop(os.getpid(), None):
        with suppress(OSError), exporter:
            exporter.kill()


def _exporter() -> subprocess.Popen[bytes]:
    if running := _EXPORTERS.get(os.getpid()):
        return running
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-P", "-m", "dubito.engines.onnx_exporter"]
    _EXPORTERS[os.getpid()] = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    )
    return _EXPORTERS[os.getpid()]
