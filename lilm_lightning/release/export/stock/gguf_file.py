"""Writing a GGUF file, one tensor at a time."""

import math
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType, LlamaFileType
from numpy.typing import NDArray
from torch import Tensor

from lilm_lightning.release.export.stock.gguf_layout import Q8_BLOCK, Layout

Dtype = Literal["f32", "bf16", "q8_0"]

_KINDS = {
    "f32": (Kind.F32, LlamaFileType.ALL_F32),
    "bf16": (Kind.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Kind.Q8_0, LlamaFileType.MOSTLY_Q8_0),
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
        return Kind.BF16 if kind == Kind.Q8_0 and shape[-1] % Q8_BLOCK else kind


def _encoded(tensor: Tensor, kind: Kind) -> NDArray[Any]:
    numbers = tensor.cpu().contiguous().numpy()
    if kind == Kind.F32:
        return numbers
    encoded = np.empty(gguf.quant_shape_to_byte_shape(numbers.shape, kind), np.uint8)
    step = math.ceil(_NUMBERS_AT_ONCE / numbers.shape[1])
    for start in range(0, len(numbers), step):
        encoded[start : start + step] = gguf.quantize(numbers[start : start + step], kind)
    return encoded
