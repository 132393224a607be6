"""Parse an ONNX file without reading its weights.

The protobuf wire format is walked directly, and each large `raw_data` is replaced by an
external-data reference to its place in the same file.
"""

from __future__ import annotations

import onnx
from google.protobuf.message import DecodeError

from ..ir.limits import MAX_NESTING, WEIGHT_BYTES

SAME_FILE = "."
_RAW_DATA = 9
# The fields that lead from each kind of message towards a tensor.
_CHILDREN = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_FIXED_WIDTHS = {1: 8, 5: 4}


def parse_skeleton(data: memoryview) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.ParseFromString(_strip(data, 0, len(data), "model", 0))
    return model


def point_to(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> onnx.TensorProto:
    del tensor.external_data[:]
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _strip(data: memoryview, position: int, end: int, kind: str, depth: int) -> bytes:
    if depth > 3 * MAX_NESTING + 6:
        raise DecodeError("messages are nested too deeply")
    pieces: list[bytes | memoryview] = []
    copied = position
    while position < end:
        start = position
        tag, position = _read_varint(data, position, end)
        field, wire_type = tag >> 3, tag & 7
        if wire_type == 0:
            _, position = _read_varint(data, position, end)
            continue
        if wire_type == 2:
            length, position = _read_varint(data, position, end)
        elif (length := _FIXED_WIDTHS.get(wire_type, 0)) == 0:
            raise DecodeError("unknown wire type")
        body, position = position, position + length
        if position > end:
            raise DecodeError("a field runs past the end of the file")
        if length < WEIGHT_BYTES:
            continue
        if kind == "tensor" and field == _RAW_DATA:
            replacement = point_to(onnx.TensorProto(), SAME_FILE, body, length).SerializeToString()
        elif field in _CHILDREN[kind]:
            inner = _strip(data, body, position, _CHILDREN[kind][field], depth + 1)
            replacement = _varint(tag) + _varint(len(inner)) + inner
        else:
            continue
        pieces += [data[copied:start], replacement]
        copied = position
    pieces.append(data[copied:end])
    if kind == "tensor" and len(pieces) > 1:
        # The reference goes last, so that an explicit `data_location: DEFAULT` cannot undo it.
        pieces.append(pieces.pop(1))
    return b"".join(pieces)


def _read_varint(data: memoryview, position: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            break
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise DecodeError("a number is cut short")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
