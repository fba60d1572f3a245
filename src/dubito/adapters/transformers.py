"""transformers classifiers, semantic segmenters, depth models and detectors."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from dubito.adapters.base import Hints, short_names
from dubito.adapters.processors import preprocess_of, processor_of
from dubito.core.errors import DubitoError

_HEADS = {
    "ForImageClassification": "classification",
    "ForSemanticSegmentation": "segmentation",
    "ForDepthEstimation": "regression",
    "ForObjectDetection": "detection",
}
# Detectors whose last class is "no object". The others score each class with a sigmoid.
_SOFTMAX_DETECTORS = ("detr", "table-transformer", "yolos")
_DETECTOR_HEADS = ("class_labels_classifier", "bbox_predictor", "class_embed", "bbox_embed")
_NOISY_LAYERS = 2
# Settings that make transformers fetch weights or code or open files, and one that gives settings other names.
_FETCHING = {
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "use_pretrained_backbone",
    "use_timm_backbone",
    "backbone",
    "backbone_kwargs",
    "model_args",
    "name_or_path",
    "attribute_map",
}
_LABELS = ("id2label", "label2id")
_QUERY_MASKS = ("ForUniversalSegmentation", "ForInstanceSegmentation", "ForSegmentation")
# DPT has this layer but never calls it, and its published weights leave it out.
_UNUSED = "fusion_stage.layers.0.residual_layer1."


def create(name: str, pretrained: bool, num_classes: int | None) -> tuple[nn.Module, Hints]:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if num_classes not in (None, config.num_labels):
        config.num_labels = num_classes
    if not pretrained:
        model = _auto_class(name, config).from_config(config, trust_remote_code=False)
        return model.float(), hints(model)
    with _quiet():
        model, report = _auto_class(name, config).from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(filter(_is_needed, report["missing_keys"])):
        raise DubitoError(f"{name} has no weights for {missing[0]}, which would stay random; give a trained model.")
    return model.float(), hints(model)


def create_like(folder: Path) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=False)
    return _auto_class(str(folder), config).from_config(config, trust_remote_code=False).float()


def take_config(model: Any, folder: Path) -> None:
    saved = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=False)
    if saved.id2label and (saved.id2label.get(0) != "LABEL_0" or saved.num_labels != model.config.num_labels):
        model.config.id2label = saved.id2label
    model.config.problem_type = getattr(saved, "problem_type", None) or getattr(model.config, "problem_type", None)
    if processor_of(str(folder)):
        model.config.name_or_path = str(folder)


def check_task(model: Any, task: str | None) -> None:
    name = _class_of_forward(model)
    has_boxes = "Detr" in name
    if name.endswith(_QUERY_MASKS) and not (has_boxes and task == "detection"):
        raise DubitoError(
            f"{name} gives a mask for each query, and its queries are not classes; "
            + ("for its boxes alone give --task detection (task='detection' in Python), or " if has_boxes else "")
            + "choose a model for semantic segmentation."
        )


def is_multilabel(model: Any) -> bool:
    """Whether a classifier's config says that its labels are independent. One label is read alike either way."""
    is_declared = getattr(getattr(model, "config", None), "problem_type", None) == "multi_label_classification"
    return is_declared and model.config.num_labels > 1 and "ForImageClassification" in _class_of_forward(model)


def published_names(model: Any) -> dict[str, str]:
    """The name that ``save_pretrained`` gives to each tensor that it only renames."""
    from transformers.core_model_loading import revert_weight_conversion

    state = {name: each for name, each in model.state_dict().items() if isinstance(each, Tensor)}
    names = {id(each): name for name, each in state.items()}
    pairs = ((names.get(id(each)), name) for name, each in revert_weight_conversion(model, state).items())
    return {name: published for name, published in pairs if name and name != published}


def converted(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """``state`` as ``from_pretrained`` reads it, which knows the names and layouts of earlier releases."""
    tensors = {name: each for name, each in state.items() if isinstance(each, Tensor)}
    if not tensors or isinstance(model, transformers.TimmBackbone):  # that one would fetch timm's weights
        return state
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True, "dtype": torch.float32}
    try:
        with _quiet():
            read, report = type(model).from_pretrained(
                None, config=deepcopy(model.config), state_dict=tensors, **options
            )
    except (TypeError, ValueError, RuntimeError):  # the names that do not fit are reported by the caller
        return state
    # Tables of indices are computed, and some releases do not save them.
    tables = {name for name, each in read.named_buffers() if not each.is_floating_point()}
    missing = set(filter(_is_needed, report["missing_keys"])) - tables
    others = dict.fromkeys(report["unexpected_keys"], torch.empty(0))
    others |= {name: torch.empty(shape, device="meta") for name, shape, _ in report["mismatched_keys"]}
    return {name: each for name, each in read.state_dict().items() if name not in missing} | others


def hints(model: Any) -> Hints:
    kind = type(model).__name__
    head = "ForObjectDetection" if "Detr" in kind and kind.endswith(_QUERY_MASKS) else _head(kind)
    if head is None:
        return Hints()
    task, config = _HEADS[head], model.config
    processor = processor_of(str(config.name_or_path))
    preprocess = preprocess_of(processor, config, task)
    if task == "classification" and getattr(config, "problem_type", None) == "regression":
        task = "regression"
    is_named = task != "regression" and config.id2label and config.id2label.get(0) != "LABEL_0"
    names = short_names(config.id2label, config.num_labels) if is_named else None
    if task == "detection":
        outputs = "logits" if config.model_type in _SOFTMAX_DETECTORS else "sigmoid_logits"
        layers = [name for name, _ in model.named_modules() if re.fullmatch(r"(.*\.)?decoder\.layers\.\d+", name)]
        has_dropout = bool(getattr(config, "dropout", 0))
        sites = {"within": layers[-_NOISY_LAYERS:]} if layers and has_dropout else {"detection": _heads(model)}
        # Queries are trained not to repeat one another.
        return Hints(task, preprocess, names, outputs, options={"nms_iou": 1.0}, sites=sites)
    ignore_index = getattr(config, "semantic_loss_ignore_index", None)
    # Older repositories spell it without the "do".
    is_reduced = any(getattr(processor, name, False) is True for name in ("do_reduce_labels", "reduce_labels"))
    numbering = "reduced" if is_reduced and task == "segmentation" else None
    options = {"multilabel": True} if is_multilabel(model) else {}
    return Hints(task, preprocess, names, ignore_index=ignore_index, options=options, label_numbering=numbering)


def configs(model: Any) -> Iterable[dict[str, Any]]:
    if head := _head(type(model).__name__):
        options = json.loads(model.config.to_json_string(use_diff=False))
        # Some kinds of model have several classes for one head.
        yield {"head": head, "options": _offline(options | {"architectures": [type(model).__name__]})}


def build(config: dict[str, Any]) -> nn.Module:
    options = _offline(config["options"])
    settings = transformers.CONFIG_MAPPING[options.pop("model_type")].from_dict(options)
    return getattr(transformers, f"AutoModel{_head(config['head'])}").from_config(settings, trust_remote_code=False)


def _class_of_forward(model: Any) -> str:
    return model.forward.__qualname__.partition(".")[0]


def _head(class_name: str) -> str | None:
    return next((head for head in _HEADS if head in class_name), None)


def _heads(model: nn.Module) -> list[str] | str:
    """The last of the layers that give classes and boxes."""
    modules = {name: module for name, module in model.named_modules() if name.rpartition(".")[2] in _DETECTOR_HEADS}
    return [
        f"{name}.{len(each) - 1}" if isinstance(each, nn.ModuleList) else name for name, each in modules.items()
    ] or "auto"


def _offline(options: dict[str, Any]) -> dict[str, Any]:
    """Without whatever could name a repository, a file or code."""

    def is_safe(name: str, value: object) -> bool:
        if name.startswith("_") or (isinstance(value, str) and re.search(r"[:/\\]", value)):
            return False
        # A bare name is built by timm itself.
        return name not in _FETCHING or (name, options.get("model_type")) == ("backbone", "timm_backbone")

    return {
        name: _offline(value) if isinstance(value, dict) and name not in _LABELS else value
        for name, value in options.items()
        if is_safe(name, value)
    }


def _auto_class(name: str, config: Any) -> Any:
    if head := _head(" ".join(config.architectures or [])):
        return getattr(transformers, f"AutoModel{head}")
    raise DubitoError(
        f"{name} is a {', '.join(config.architectures or [config.model_type])}; "
        "choose a model for image classification, semantic segmentation, depth estimation or object detection."
    )


def _is_needed(name: str) -> bool:
    return _UNUSED not in name and "num_batches_tracked" not in name


@contextmanager
def _quiet() -> Iterator[None]:
    """Without its bar and its table for the loading of weights. Both settings are the user's, and are put back."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging._tqdm_active
    logging.set_verbosity_error()
    logging._tqdm_active = False  # disable_progress_bar() would switch off those of downloads too
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging._tqdm_active = has_bars
