"""One part of a trace, run by ONNX Runtime."""

from collections.abc import Mapping

import onnxruntime
import torch
from torch import Tensor

from dubito.engines.onnx_graph import Graph
from dubito.engines.onnx_steps import write
from dubito.engines.parts import Part
from dubito.engines.tape import Slot


class Session:
    def __init__(self, part: Part) -> None:
        graph = Graph(part.inputs)
        for step in part.steps:
            write(graph, step)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # a failure comes as an exception too
        # Threads that spin between runs would take the cores from torch's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        model = graph.model(part.outputs)
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._inputs, self._outputs = graph.inputs, part.outputs

    def __call__(self, values: Mapping[Slot, Tensor]) -> Mapping[Slot, Tensor]:
        feed = {name: values[slot].detach().contiguous().numpy() for name, slot in self._inputs.items()}
        return dict(zip(self._outputs, map(torch.from_numpy, self._session.run(None, feed)), strict=True))
