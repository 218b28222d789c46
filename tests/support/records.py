"""TFRecords and Examples by the letter of their specifications, sharing no code with chipmill."""

import struct

import google_crc32c
import numpy as np

CODES = {"uint8": 0, "int16": 1, "float32": 2, "int32": 3}


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def frame(data, length=None):
    size = struct.pack("<Q", len(data) if length is None else length)
    return size + masked_crc(size) + data + masked_crc(data)


def unframe(content):
    while content:
        (length,) = struct.unpack("<Q", content[:8])
        data = content[12 : 12 + length]
        assert content[: 16 + length] == frame(data)
        yield data
        content = content[16 + length :]


def _varint(number):
    number, out = int(number) % 2**64, bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def encode(features):
    """Each value is a list of bytes, or of whole numbers, or of floats."""
    entries = b""
    for key, values in features.items():
        if len(values) == 0 or isinstance(values[0], bytes):
            feature = _field(1, b"".join(_field(1, value) for value in values))
        elif np.asarray(values).dtype.kind == "f":
            feature = _field(2, _field(1, np.asarray(values, "<f4").tobytes()))
        else:
            feature = _field(3, _field(1, b"".join(map(_varint, values))))
        entries += _field(1, _field(1, key.encode()) + _field(2, feature))
    return _field(1, entries)


def _read_varint(data, at):
    number = shift = 0
    while True:
        number |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return number, at


def _fields(data):
    at = 0
    while at < len(data):
        tag, at = _read_varint(data, at)
        length, at = _read_varint(data, at)
        yield tag >> 3, data[at : at + length]
        at += length


def decode(data):
    features = {}
    for _, entry in _fields(dict(_fields(data))[1]):
        parts = dict(_fields(entry))
        ((kind, body),) = _fields(parts[2])
        values = [value for _, value in _fields(body)]
        if kind == 2:
            values = np.frombuffer(b"".join(values), "<f4").tolist()
        elif kind == 3:
            packed, values, at = b"".join(values), [], 0
            while at < len(packed):
                number, at = _read_varint(packed, at)
                values.append(number - 2**64 * (number >= 2**63))
        features[parts[1].decode()] = values
    return features


def array_features(**arrays):
    features = {}
    for key, array in arrays.items():
        features[key] = [array.tobytes()]
        features[f"{key}_sz"] = list(array.shape)
        features[f"{key}_dtype"] = [CODES[array.dtype.name]]
    return features


def write_records(path, examples):
    path.write_bytes(b"".join(frame(encode(features)) for features in examples))
    return path


def read_records(path):
    return [decode(data) for data in unframe(path.read_bytes())]
