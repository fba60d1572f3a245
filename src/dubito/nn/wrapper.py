"""A module around one layer."""

from typing import Any

from torch import nn


class LayerWrapper(nn.Module):
    """Code that reads the layer's attributes, such as ``head.weight.dtype``, still finds them."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "layer":
                raise
            return getattr(self.layer, name)
