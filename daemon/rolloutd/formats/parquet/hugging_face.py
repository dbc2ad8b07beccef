"""The note in a file's Arrow schema by which Hugging Face's `datasets` knows which values are images."""

from typing import Any

import msgspec
import pyarrow as pa

from rolloutd.columns.arrow import is_image


def with_features(schema: pa.Schema) -> pa.Schema:
    features = {field.name: _feature(field.type) for field in schema if _has_image(field.type)}
    note = msgspec.json.encode({"info": {"features": features}})
    return schema.with_metadata({b"huggingface": note}) if features else schema


def _has_image(kind: pa.DataType) -> bool:
    return is_image(kind) or any(_has_image(kind.field(number).type) for number in range(kind.num_fields))


def _feature(kind: pa.DataType) -> dict[str, Any]:
    if is_image(kind):
        return {"_type": "Image"}
    if pa.types.is_struct(kind):
        return {field.name: _feature(field.type) for field in kind}
    if pa.types.is_nested(kind):
        return {"_type": "List", "feature": _feature(kind.value_type), "length": getattr(kind, "list_size", -1)}
    return {"_type": "Value", "dtype": f"float{kind.bit_width}" if pa.types.is_floating(kind) else str(kind)}
