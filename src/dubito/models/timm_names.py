"""Checking a timm name before it is built."""

import timm

from dubito.core.errors import DubitoError


def known_timm_name(name: str) -> str:
    """``name``, if timm itself defines it. One with a source prefix would be fetched from elsewhere."""
    if ":" in name or not timm.is_model(name):
        raise DubitoError(f"timm has no model called {name!r}; see timm.list_models(), or try 'resnet18'.")
    return name
