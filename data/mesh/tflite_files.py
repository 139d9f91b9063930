"""Reading a TensorFlow Lite file of the kind that BlazePose comes in: a list of plain convolutional operations."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from engines.errors import InputError

_OPTIONS = {
    "CONV_2D": ("Conv2DOptions", ("Padding", "StrideH", "StrideW", "FusedActivationFunction")),
    "DEPTHWISE_CONV_2D": ("DepthwiseConv2DOptions", ("Padding", "StrideH", "StrideW", "FusedActivationFunction")),
    "MAX_POOL_2D": ("Pool2DOptions", ("StrideH", "StrideW", "FilterHeight", "FilterWidth")),
    "ADD": ("AddOptions", ("FusedActivationFunction",)),
    "RESIZE_BILINEAR": ("ResizeBilinearOptions", ("AlignCorners", "HalfPixelCenters")),
}


def _options(operator: Any, kind: str) -> dict[str, int]:
    import tflite

    if kind not in _OPTIONS:
        return {}
    class_name, fields = _OPTIONS[kind]
    options, table = getattr(tflite, class_name)(), operator.BuiltinOptions()
    options.Init(table.Bytes, table.Pos)
    return {field: int(getattr(options, field)()) for field in fields}


def read_tflite(path: Path) -> dict[str, Any]:
    """The arguments of `models.mesh.tflite_graph.Graph`. Tensors are known by their numbers in the file."""
    import tflite

    dtypes = {tflite.TensorType.FLOAT32: "<f4", tflite.TensorType.FLOAT16: "<f2", tflite.TensorType.INT32: "<i4"}
    contents = path.read_bytes()
    try:
        if not tflite.Model.ModelBufferHasIdentifier(contents, 0):
            raise ValueError("it lacks the format's signature")
        model = tflite.Model.GetRootAsModel(contents, 0)
        graph, constants, shapes, operations = model.Subgraphs(0), {}, {}, []
        for number in range(graph.TensorsLength()):
            tensor = graph.Tensors(number)
            shapes[number] = tuple(tensor.Shape(axis) for axis in range(tensor.ShapeLength()))
            if (buffer := model.Buffers(tensor.Buffer())).DataLength():
                constants[number] = buffer.DataAsNumpy().view(dtypes[tensor.Type()]).reshape(shapes[number])
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            kind = tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode())
            inputs, output = operator.InputsAsNumpy().tolist(), operator.Outputs(0)
            if kind == "DEQUANTIZE":
                constants[output] = constants.pop(inputs[0]).astype(np.float32)
            else:
                operations.append((kind, inputs, output, _options(operator, kind)))
        ends = {"source": graph.Inputs(0), "results": graph.OutputsAsNumpy().tolist()}
    except (ValueError, KeyError, IndexError, TypeError, struct.error) as error:
        raise InputError(
            f"{path} is not a whole TensorFlow Lite model with float weights ({error}). "
            "Replace it, or run `stepkeel mesh fetch --overwrite`."
        ) from error
    return {"operations": operations, "constants": constants, "shapes": shapes, **ends}
