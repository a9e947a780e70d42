"""Reading a skops archive of simple objects without skops, which is slow to import."""

import json
from collections.abc import Collection
from pkgutil import resolve_name
from typing import Any
from zipfile import ZipFile

import numpy as np

_PROTOCOL = 2
_KEY_TYPES = {"builtins.str": str, "builtins.int": int}


class UnsupportedNodeError(Exception):
    """The archive holds a node that only skops reads."""


def read_simple_archive(archive: ZipFile, types: Collection[str]) -> Any:
    """Deserialize JSON values, containers, numeric arrays and objects of the given types."""

    def get_type_name(node: dict[str, Any]) -> str:
        return f"{node['__module__']}.{node['__class__']}"

    def build_node(node: dict[str, Any]) -> Any:
        match node["__loader__"], get_type_name(node):
            case "JsonNode", _:
                return json.loads(node["content"])
            case "ListNode", "builtins.list":
                return [*map(build_node, node["content"])]
            case "TupleNode", "builtins.tuple":
                return tuple(map(build_node, node["content"]))
            case "TypeNode", type_name if type_name in _KEY_TYPES:
                return _KEY_TYPES[type_name]
            case "DictNode", "builtins.dict":
                items = zip(build_node(node["key_types"]), node["content"].items(), strict=True)
                return {key_type(key): build_node(value) for key_type, (key, value) in items}
            case "NdArrayNode", type_name if node["type"] == "numpy" and type_name.startswith(
                "numpy."
            ):
                with archive.open(node["file"]) as file:
                    array = np.lib.format.read_array(file, allow_pickle=False)
                return array if type_name == "numpy.ndarray" else array[()]
            case "ObjectNode", type_name if type_name in types:
                instance = object.__new__(resolve_name(type_name))
                getattr(instance, "__setstate__", vars(instance).update)(
                    build_node(node["content"])
                )
                return instance
        raise UnsupportedNodeError

    schema = json.loads(archive.read("schema.json"))
    if schema["protocol"] != _PROTOCOL:
        raise UnsupportedNodeError
    return build_node(schema)
