"""Writing a GGUF file, one tensor at a time."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType, LlamaFileType
from numpy.typing import NDArray
from torch import Tensor

from lilm_lightning.checkpoints.stock.gguf_layout import Layout

Dtype = Literal["f32", "bf16", "q8_0", "q4_0"]
QUANTISED = ("q8_0", "q4_0")

_KINDS = {
    "f32": (Kind.F32, LlamaFileType.ALL_F32),
    "bf16": (Kind.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Kind.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "q4_0": (Kind.Q4_0, LlamaFileType.MOSTLY_Q4_0),
}
# They have two dimensions, but llama.cpp reads them in float32 only.
_NOT_MATRICES = ("conv1d.weight", "conv.weight", "ssm_a", "ssm_d", "ssm_norm.weight")
_NUMBERS_AT_ONCE = 1 << 20


class GgufFile:
    """Writes a layout. The file lists its tensors first, so each is made twice and none is kept."""

    def __init__(self, layout: Layout, dtype: Dtype) -> None:
        self._layout, self._dtype = layout, dtype
        self._shapes: dict[str, tuple[int, ...]] = {}
        for name, tensor in layout.tensors():
            self._shapes[name] = tuple(tensor.shape)
            del tensor  # Before the next is made: the two largest come together.

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self._shapes.values()))

    def as_stored(self) -> Callable[[str], Tensor]:
        """Give each tensor by its name, as a reader gets it. Ask in the layout's order."""
        tensors = self._layout.tensors()

        def stored(name: str) -> Tensor:
            tensor, kind = next(t for found, t in tensors if found == name), self._kind(name)
            return torch.from_numpy(gguf.dequantize(_encoded(tensor, kind), kind))

        return stored

    def write(self, path: Path, metadata: dict[str, Any]) -> None:
        writer = gguf.GGUFWriter(path, self._layout.name)
        writer.add_file_type(_KINDS[self._dtype][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        settings = {f"{self._layout.name}.{k}": v for k, v in self._layout.settings().items()}
        for key, value in (settings | metadata).items():
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, shape in self._shapes.items():
            stored = self._kind(name)
            in_bytes = gguf.quant_shape_to_byte_shape(shape, stored)
            writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), stored)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in self._layout.tensors():
                writer.write_tensor_data(_encoded(tensor, self._kind(name)))
                del tensor
        finally:
            writer.close()

    def _kind(self, name: str) -> Kind:
        shape, kind = self._shapes[name], _KINDS[self._dtype][0]
        if len(shape) < 2 or name.endswith(_NOT_MATRICES):
            return Kind.F32
        if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:  # Its rows are not whole blocks.
            return Kind.BF16
        # The head suffers most from four bits, so llama-quantize spares it too.
        head = "output.weight" if "output.weight" in self._shapes else "token_embd.weight"
        return Kind.Q8_0 if kind == Kind.Q4_0 and name == head else kind


def _encoded(tensor: Tensor, kind: Kind) -> NDArray[Any]:
    numbers = tensor.cpu().contiguous().numpy()
    if kind == Kind.F32:
        return numbers
    encoded = np.empty(gguf.quant_shape_to_byte_shape(numbers.shape, kind), np.uint8)
    step = math.ceil(_NUMBERS_AT_ONCE / numbers.shape[1])
    for start in range(0, len(numbers), step):
        encoded[start : start + step] = gguf.quantize(numbers[start : start + step], kind)
    return encoded
