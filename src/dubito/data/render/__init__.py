"""Seeded synthetic street drives with exact labels, instances, depth and optical flow."""

from dubito.data.render.drive import RenderedFrame, render_drive
from dubito.data.render.street import UNKNOWN

__all__ = ["UNKNOWN", "RenderedFrame", "render_drive"]
