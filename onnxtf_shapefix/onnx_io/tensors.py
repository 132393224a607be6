"""TensorProtos to constants. Large ones are mapped from their file."""

from __future__ import annotations

import math
import mmap
import os
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ..errors import BadInputError, brief
from ..ir.limits import MAX_FOLDED_ELEMENTS, WEIGHT_BYTES
from ..ir.model import bit_width
from ..ir.weights import Nibbles, StoredConstant, map_file
from .skeleton import SAME_FILE


class TensorReader:
    """Turns TensorProtos into constants. With no model path, locations are our own and trusted."""

    def __init__(self, model_path: Path | None) -> None:
        self.model_path = model_path
        self.maps: dict[Path, mmap.mmap] = {}

    def read(self, tensor: onnx.TensorProto, name: str) -> gs.Constant:
        try:
            if any(dim < 0 for dim in tensor.dims):
                raise ValueError("a dim is negative")
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return gs.Constant(name, onnx.numpy_helper.to_array(tensor))
            return self._read_external(tensor, name)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise BadInputError(f"tensor {name!r} is damaged ({brief(error)}). Export the model again.") from None

    def read_sparse(self, tensor: onnx.SparseTensorProto, name: str) -> gs.Constant:
        if math.prod(tensor.dims) > 64 * MAX_FOLDED_ELEMENTS:
            raise BadInputError(f"sparse tensor {name!r} is too large to make dense. Export it as a dense tensor.")
        values, indices = (self.read(part, name).values for part in (tensor.values, tensor.indices))
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        (dense.reshape(-1) if indices.ndim == 1 else dense)[indices if indices.ndim == 1 else tuple(indices.T)] = values
        return gs.Constant(name, dense)

    def _read_external(self, tensor: onnx.TensorProto, name: str) -> gs.Constant:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file, offset = self._locate(entries.get("location", ""), name), int(entries.get("offset", 0))
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        count = math.prod(tensor.dims)
        length = math.ceil(count * bit_width(dtype) / 8)
        if int(entries.get("length", length)) != length:
            raise ValueError(f"it has {entries['length']} bytes where its shape needs {length}")
        try:
            size = file.stat().st_size
            if offset < 0 or offset + length > size:
                raise BadInputError(
                    f"the external data file {file} is too short: tensor {name!r} ends at byte {offset + length}, "
                    f"but the file has {size}. Copy or download it again."
                )
            if length and file not in self.maps:
                self.maps[file] = map_file(file)
        except OSError as error:
            raise BadInputError(
                f"cannot read the external data file {file} ({error.strerror}). Put it beside the model."
            ) from None
        if length < WEIGHT_BYTES or bit_width(dtype) < 4:
            raw = self.maps[file][offset : offset + length] if length else b""
            inline = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw)
            return gs.Constant(name, onnx.numpy_helper.to_array(inline))
        if bit_width(dtype) == 4:
            pairs = np.frombuffer(self.maps[file], np.uint8, length, offset)
            return StoredConstant(name, Nibbles(pairs, dtype, tuple(tensor.dims)), file, offset)
        values = np.frombuffer(self.maps[file], dtype, count, offset).reshape(tuple(tensor.dims))
        return StoredConstant(name, values, file, offset)

    def _locate(self, location: str, name: str) -> Path:
        if self.model_path is None:
            return Path(location)
        if location == SAME_FILE:
            return self.model_path
        # Judged as text, not resolved: a Hugging Face cache links each file to a blob elsewhere.
        relative = PurePosixPath(os.path.normpath(location).replace("\\", "/"))
        if not location or relative.is_absolute() or ".." in relative.parts:
            raise BadInputError(
                f"tensor {name!r} keeps its data at {location!r}, outside the model's folder. "
                "Save the model again with its data beside it."
            )
        return self.model_path.parent / relative
