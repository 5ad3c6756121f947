"""The ONNX backend interface, which the ONNX package's conformance tests drive.

The module itself serves as the backend: `onnx.backend.test.BackendTest(onnx_backend)`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from zeropoint.api.model import Model, load
from zeropoint.errors import DeviceError, Error, UnsupportedError


class BackendRep(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [info.name for info in model.outputs])

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is a list of arrays in order, a dict by name, or the only array."""
        arguments = inputs if isinstance(inputs, list | tuple) else [inputs]
        return self._outputs(*self.model.run(*arguments, **options))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        """`device` is ONNX's "CPU" or "CUDA:N", or any of `zp.load`, which takes the options."""
        # The conformance runner passes its tolerances to the backend too.
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return BackendRep(load(model.SerializeToString(), device=device.lower(), **options))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            cls.prepare(model, device, **options)
        except (UnsupportedError, DeviceError):
            return False
        return True

    @classmethod
    def supports_device(cls, device: str) -> bool:
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
        try:
            cls.prepare(helper.make_model(helper.make_graph([], "probe", [x], [x])), device)
        except Error:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """The option `opset_version` defaults to the newest. `outputs_info` is not needed."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = options.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], "node", declared, outputs),
            opset_imports=[helper.make_opsetid("", opset)],
        )
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
