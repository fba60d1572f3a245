"""Comparing settings that were saved with today's."""

from typing import Any


def still_holds(saved: Any, current: Any) -> bool:
    """Whether JSON values agree. An option that did not exist at the time of saving must now be off or unset."""
    if not (isinstance(saved, dict) and isinstance(current, dict)):
        return bool(saved == current)
    added = {name: value for name, value in current.items() if name not in saved}
    return not any(added.values()) and all(still_holds(value, current.get(name)) for name, value in saved.items())
