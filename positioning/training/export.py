"""Export of a trained network to ONNX."""

import logging
import warnings

import torch

from acquisition.utils.arrays import FloatArray
from positioning.model_format import ONNX_INPUT, ONNX_OUTPUT


def export_onnx(network: torch.nn.Module, examples: FloatArray) -> bytes:
    """Return the graph, for any batch size. `examples` has the features of two samples or more."""
    for name in ("torch.onnx", "onnxscript"):  # They log each optional operator that they skip.
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls its own deprecated functions.
        program = torch.onnx.export(
            network,
            (torch.from_numpy(examples).contiguous(),),
            input_names=[ONNX_INPUT],
            output_names=[ONNX_OUTPUT],
            dynamic_shapes=({0: torch.export.Dim("samples")},),
            verbose=False,
        )
    assert program
    graph = program.model_proto
    for node in graph.graph.node:  # Its metadata has stack traces, with local file paths.
        del node.metadata_props[:]
    return bytes(graph.SerializeToString())
