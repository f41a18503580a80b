"""Small ONNX models, written as text, with random weights."""

import numpy as np
import onnx.parser
from onnx import numpy_helper


def model_of(text, **weights):
    """Each weight is given as an array, or as the shape of a random one."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text)
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = rng.uniform(0.5, 1.5, value) if len(value) == 1 else rng.normal(0, 0.3, value)
            value = value.astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    return model


def classifier(batch="N"):
    return model_of(
        f"""classifier (float[{batch}, 3, 8, 8] x) => (float[{batch}, 5] y) {{
            [first] c = Conv <pads = [1, 1, 1, 1]> (x, w, b)
            n = BatchNormalization <momentum = 0.9> (c, scale, shift, mean, variance)
            r = Relu(n)
            p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)
            d = Conv <pads = [1, 1, 1, 1]> (p, v)
            s = Add(d, p)
            g = GlobalAveragePool(s)
            features = Reshape(g, flat)
            dropped = Dropout(features)
            y = MatMul(dropped, head)
        }}""",
        w=(4, 3, 3, 3),
        v=(4, 4, 3, 3),
        head=(4, 5),
        flat=np.array([batch, -1] if batch != "N" else [-1, 4]),
        **dict.fromkeys(["b", "scale", "shift", "mean", "variance"], (4,)),
    )


def images(count):
    return np.random.default_rng(count).normal(size=(count, 3, 8, 8)).astype(np.float32)
