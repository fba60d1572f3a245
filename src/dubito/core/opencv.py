"""OpenCV, which an installer may have left out: any of its builds will do, so none can be required."""

from dubito.core.errors import DubitoError, first_line

try:
    import cv2 as cv2
except ImportError as error:
    problem = (
        "is not installed; run:"
        if isinstance(error, ModuleNotFoundError) and error.name == "cv2"
        else f"does not load ({first_line(error)}); uninstall it, and run:"
    )
    raise DubitoError(f"dubito needs OpenCV, which {problem} pip install opencv-python-headless") from None
