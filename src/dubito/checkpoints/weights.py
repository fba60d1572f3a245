"""Weights that users bring, and putting them into a model."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor, nn

from dubito.checkpoints.pickles import Placeholder, read_pickle
from dubito.core.errors import DubitoError, first_line
from dubito.core.names import plain_name, under
from dubito.core.torch_internals import CHILDREN, TABLES

State = dict[str, Any]

# The file names of save_pretrained. Sharded weights have an index of the same name plus ".index.json".
_PUBLISHED = ("model.safetensors", "pytorch_model.bin")
_AVERAGED = ("state_dict_ema.", "model_ema.")  # timm takes these before any others
# Lightning and MMEngine put the averaged weights under state_dict, and keep the others beside it.
_TRAINERS = ("pytorch-lightning_version", "current_model_state.", "meta.", "message_hub.")
# Extra tensors that only serve training or profiling. Any other extra means that this is another architecture.
_SPARE = re.compile(r"aux.*|(.*\.)?(num_batches_tracked|n_averaged|total_ops|total_params)", re.IGNORECASE)


def read_weights(source: Path) -> State:
    """Read a file or a ``save_pretrained`` folder into a flat dict. ``FILE:KEY`` reads only what is under KEY."""
    file, _, key = str(source).rpartition(":")
    if not source.exists() and Path(file).is_file():
        state = read_weights(Path(file))
        if not any(isinstance(each, Tensor) for each in under(f"{key}.", state).values()):
            keys = dict.fromkeys(name.partition(".")[0] for name, each in state.items() if isinstance(each, Tensor))
            raise DubitoError(f"{file} has no weights under {key!r}; it has some under {', '.join(list(keys)[:8])}.")
        return under(f"{key}.", state)
    if source.is_dir() and (published := published_weights(source)):
        source = published
    if not source.is_file():
        raise DubitoError(f"There is no weights file at {source}; check the path.")
    try:
        return {name: value for content in _contents(source) for name, value in _flattened(content)}
    except Exception as error:
        raise DubitoError(
            f"Cannot read weights from {source} ({first_line(error)[:80]}); give a whole file from "
            "torch.save(model.state_dict(), path), a training checkpoint or safetensors."
        ) from error


def published_weights(folder: Path) -> Path | None:
    """The file that ``save_pretrained`` wrote there."""
    paths = (folder / f"{name}{end}" for name in _PUBLISHED for end in ("", ".index.json"))
    return next((path for path in paths if path.is_file()), None)


def load_weights(
    model: nn.Module, state: State, source: Path, converted: Callable[[State], State] = lambda state: state
) -> str:
    """Fill all of ``model`` from the one part of ``state`` that fits it, and return that part's prefix.

    If a part does not fit, ``converted`` may rename its tensors to what the model's library calls them now.
    """
    own, tried = _Slots(model), {}
    for prefix in own.prefixes_in(state):
        tried[prefix] = own.filled_from(part := under(prefix, state))
        if tried[prefix].problems:
            tried[prefix] = min(tried[prefix], own.filled_from(converted(part)), key=lambda each: len(each.problems))
    fitting = {prefix: each.values for prefix, each in tried.items() if not each.problems}
    if not fitting:
        first, *others = min((each.problems for each in tried.values()), key=len)
        raise DubitoError(
            f"The weights in {source} do not fit the model: {first}{f', and {len(others)} more' if others else ''}; "
            "check the architecture and its number of classes."
        )
    prefix = _chosen(fitting, state, source)
    # The model's own state dict carries the version of each layer, which quantised ones need.
    (whole := model.state_dict()).update(fitting[prefix])
    model.load_state_dict(whole)
    return prefix


class _Filling(NamedTuple):
    values: State
    problems: list[str]


class _Slots:
    """The places in a model that weights go into."""

    def __init__(self, model: nn.Module) -> None:
        self.state = model.state_dict(keep_vars=True)
        self.wanted = {name: each for name, each in self.state.items() if "num_batches_tracked" not in name}
        self.by_plain_name = {plain_name(name): name for name in self.state}
        # Buffers that the model computes for itself, which earlier releases of its library may have saved.
        self.computed = {plain_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}

    def prefixes_in(self, state: State) -> list[str]:
        """The prefixes under which ``state`` has most of the model's names."""
        if state.keys() == self.state.keys():
            return [""]
        wanted, found = set(map(plain_name, self.wanted)), Counter[str]()
        for name in state:
            starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
            found.update(name[:start] for start in starts if plain_name(name[start:]) in wanted)
        most = max(found.values(), default=0)
        return sorted((prefix for prefix, count in found.items() if count == most), key=len) or [""]

    def filled_from(self, part: State) -> _Filling:
        values, surplus = {name: value for name, value in part.items() if name in self.state}, []
        for name in [name for name in part if name not in self.state]:
            plain = plain_name(name)
            if (own := self.by_plain_name.get(plain)) and own not in values:
                values[own] = part[name]
            elif isinstance(part[name], Tensor) and plain not in self.computed and not _SPARE.fullmatch(plain):
                surplus.append(f"{name} has no place in it")
        # Tied weights are often stored under one of their names.
        tied = {id(self.state[name]): value for name, value in values.items() if isinstance(value, Tensor)}
        values = {name: tied[id(each)] for name, each in self.state.items() if id(each) in tied} | values
        problems = [f"{name} is missing" for name in self.wanted if name not in values]
        problems += [
            f"{name} is {_shape(values[name])}, not {_shape(each)}"
            for name, each in self.wanted.items()
            if name in values and not nn.parameter.is_lazy(each) and _shape(values[name]) != _shape(each)
        ]
        return _Filling(values, problems + surplus)


def _shape(value: object) -> tuple[int, ...] | str:
    return tuple(value.shape) if isinstance(value, Tensor) else "no tensor"


def _chosen(fitting: Mapping[str, State], state: State, source: Path) -> str:
    """The prefix of the weights that the checkpoint's own library would take, or of the only ones."""
    is_trainers = any(name.startswith(_TRAINERS) for name in state)
    preferred = ("state_dict.",) if is_trainers else _AVERAGED
    choices = ([prefix for prefix in fitting if prefix.startswith(key)] for key in preferred)
    distinct: list[str] = []
    for prefix in next(filter(None, choices), list(fitting)):
        if not any(_same(fitting[prefix], fitting[other]) for other in distinct):
            distinct.append(prefix)
    if len(distinct) > 1:
        keys = [prefix.removesuffix(".") for prefix in distinct]
        raise DubitoError(
            f"{source} holds {len(keys)} sets of weights that fit the model: {', '.join(keys)}; name one, as in "
            f"--weights {source}:{keys[-1]} (weights='{source}:{keys[-1]}' in Python)."
        )
    return distinct[0]


def _same(first: State, second: State) -> bool:
    pairs = ((each, second.get(name)) for name, each in first.items() if isinstance(each, Tensor))
    return all(one is other or (isinstance(other, Tensor) and one.equal(other)) for one, other in pairs)


def _contents(source: Path) -> Iterator[object]:
    """What the file holds, or what each shard holds if it is an index of shards."""
    is_index = source.name.endswith(".index.json")
    shards = sorted(set(json.loads(source.read_bytes())["weight_map"].values())) if is_index else [source.name]
    for path in map(source.with_name, shards):
        yield safetensors.torch.load_file(path) if path.suffix == ".safetensors" else read_pickle(path)


def _flattened(value: object, name: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, object]]:
    if (parts := _parts(value)) is None:
        yield name, value
    elif id(value) not in parents:
        # A state dict is flat. A container in it is a layer's extra state or the user's notes, and stays whole.
        is_state = any("." in str(key) and isinstance(part, Tensor) for key, part in parts.items())
        for key, part in parts.items():
            path = f"{name}.{key}" if name else str(key)
            yield from [(path, part)] if is_state else _flattened(part, path, (*parents, id(value)))


def _parts(value: object) -> Mapping[Any, object] | None:
    """What a dict, a list of dicts or a whole pickled module holds."""
    inside = vars(value) if isinstance(value, nn.Module) else value.attributes if isinstance(value, Placeholder) else {}
    if isinstance(inside, dict) and CHILDREN in inside:
        return {name: each for table in TABLES for name, each in inside[table].items()}
    if isinstance(value, (list, tuple)) and any(isinstance(each, Mapping) for each in value):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None
