"""ResNet18 up to its 512 pooled features, as an ONNX graph built from the weights alone."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

INPUT_NAME = "pixels"
_LAST_WEIGHT = "layer4.1.conv2.weight"
_BATCH_NORM_EPSILON = 1e-5


def build_resnet18(weights: Mapping[str, NDArray[Any]], side: int) -> onnx.ModelProto:
    """Return a model that takes normalized pixels of shape (1, 3, side, side).

    `weights` may be named as in timm or transformers, under any prefix. Other networks raise ValueError.
    """
    weights = {_to_timm_name(name): array for name, array in weights.items()}
    prefix = min((name[: -len(_LAST_WEIGHT)] for name in weights if name.endswith(_LAST_WEIGHT)), default="")
    if any(f"{prefix}{name}.weight" in weights for name in ("layer1.2.conv1", "layer1.0.conv3")):
        raise ValueError("the network is deeper than ResNet18")
    nodes: list[onnx.NodeProto] = []
    initializers: list[TensorProto] = []

    def add_node(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def get_weight(name: str) -> NDArray[np.float32]:
        if prefix + name not in weights:
            raise ValueError(f"the tensor {name} is missing")
        return weights[prefix + name].astype(np.float32)

    def add_convolution(source: str, conv: str, norm: str, stride: int) -> str:
        """Add the convolution named `conv`, fused with the batch normalization named `norm`."""
        std = np.sqrt(get_weight(f"{norm}.running_var") + _BATCH_NORM_EPSILON)
        scale = get_weight(f"{norm}.weight") / std
        kernel = get_weight(f"{conv}.weight") * scale[:, None, None, None]
        bias = get_weight(f"{norm}.bias") - get_weight(f"{norm}.running_mean") * scale
        initializers.extend([numpy_helper.from_array(kernel, conv), numpy_helper.from_array(bias, norm)])
        return add_node("Conv", source, conv, norm, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4)

    output = add_node("Relu", add_convolution(INPUT_NAME, "conv1", "bn1", 2))
    output = add_node("MaxPool", output, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for layer in range(1, 5):
        for block_index in range(2):
            block, stride = f"layer{layer}.{block_index}", 2 if layer > 1 and block_index == 0 else 1
            residual = add_node("Relu", add_convolution(output, f"{block}.conv1", f"{block}.bn1", stride))
            residual = add_convolution(residual, f"{block}.conv2", f"{block}.bn2", 1)
            if stride == 2:
                output = add_convolution(output, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            output = add_node("Relu", add_node("Add", residual, output))
    output = add_node("Flatten", add_node("GlobalAveragePool", output))
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, [1, 3, side, side])],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, [1, len(get_weight("layer4.1.bn2.bias"))])],
        initializers,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _to_timm_name(name: str) -> str:
    """Convert a tensor name from the transformers convention to that of timm and torchvision."""
    name = re.sub(r"encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}", name)
    for layer_type, abbreviation, index in (("convolution", "conv", 0), ("normalization", "bn", 1)):
        for transformers_name, timm_name in (
            ("embedder.embedder", f"{abbreviation}1"),
            ("layer.0", f"{abbreviation}1"),
            ("layer.1", f"{abbreviation}2"),
            ("shortcut", f"downsample.{index}"),
        ):
            name = name.replace(f"{transformers_name}.{layer_type}", timm_name)
    return name
