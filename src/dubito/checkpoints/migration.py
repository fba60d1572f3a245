"""Converting the settings of a folder from format version 1 to version 2. The tensors need no change."""

from typing import Any

_KINDS = {"tap": "hook", "second_opinion": "feature_probe"}


def from_version_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had a key for each signal, and a risk with a switch for each."""
    fitted = [_renamed(settings.pop(part, None)) for part in ("novelty", "second_opinion")]
    settings["signals"] = [{"kind": "neighbourhood"}, *filter(None, fitted)]
    if risk := (settings.get("calibration") or {}).get("risk"):
        novelty, probe = risk.pop("uses_novelty"), risk.pop("uses_clues")
        risk["inputs"] = [
            *("entropies", *["novelty"] * novelty, "softmax", "neighbourhood"),
            *("image_entropies", *["image_novelty"] * novelty, "place_in_image", *["feature_probe"] * probe),
        ]
    return settings


def _renamed(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_renamed, value))
    if not isinstance(value, dict) or "kind" not in value:
        return value
    fields = {"hooks" if name == "taps" else name: _renamed(part) for name, part in value.items()}
    return fields | {"kind": _KINDS.get(value["kind"], value["kind"])}
