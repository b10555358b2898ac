"""Seeded mutations of a file: of its bytes, and of the values of its JSON, TOML or Parquet."""

import json
import re

import pyarrow as pa
from pyarrow import parquet

_PIECES = [
    *(bytes([byte]) for byte in b"\"',;|\t\r\n\0\\{}[]= -.~\xff"),
    *(
        text.encode()
        for text in ("\ufeff", "\xa0", "\u2028", "[X]", "[Y]", "[MASK]", "[T]", "</doc>", "\\ud800")
    ),
    b"9" * 5000,
    b" " * 3000,
]
_DEEP = "[" * 1010 + "]" * 1010  # orjson reads it, and Python cannot print it
_VALUES = [None, True, 0, -1, 1.5, 2**63, 1e308, "", " ", "x", "\0", "~nobody-here/x", "x" * 300, "DEEP"]
_VALUES += [[], [None], ["x"], [[1]], [{}], {}, {"x": None}]


def mutate_file(name, content, rng):
    by_suffix = {
        "json": _mutate_json,
        "jsonl": _mutate_json_lines,
        "toml": _mutate_toml,
        "parquet": _mutate_parquet,
    }
    mutate = by_suffix.get(name.rpartition(".")[2], _mutate_bytes)
    return (mutate if rng.random() < 0.75 else _mutate_bytes)(content, rng)


def _mutate_bytes(content, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(content))
        end = start + rng.choice([0, 0, 1, 1, 1, 8, 60, len(content)])
        piece = rng.choice([b"", rng.randbytes(1), content[start:end] * 2, *rng.sample(_PIECES, 3)])
        content = content[:start] + piece + content[end:]
    return content


def _iterate_slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _iterate_slots(value[key])


def _encode_json(value):
    return json.dumps(value).replace('"DEEP"', _DEEP).encode()


def _mutate_json(content, rng):
    root = [json.loads(content)]
    by_key = {}  # so that a long list does not take all the draws
    for parent, key in _iterate_slots(root):
        by_key.setdefault(key if isinstance(key, str) else None, []).append((parent, key))
    parent, key = rng.choice(rng.choice(list(by_key.values())))
    if parent is not root and rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice(_VALUES)
    return _encode_json(root[0])


def _mutate_json_lines(content, rng):
    lines = content.splitlines()
    index = rng.randrange(len(lines))
    return b"\n".join([*lines[:index], _mutate_json(lines[index], rng), *lines[index + 1 :]])


def _mutate_toml(content, rng):
    value = rng.choice(list(re.finditer(rb"(?<= = ).*", content)))
    other = rng.choice([*map(_encode_json, _VALUES), b"inf", b"nan", b"2020-01-01", b'"C:\\Users"'])
    return content[: value.start()] + other + content[value.end() :]


def _mutate_parquet(content, rng):
    table = parquet.read_table(pa.BufferReader(content))
    index, metadata = rng.randrange(table.num_columns), table.schema.metadata or {}
    factlab_keys = [key for key in metadata if key.startswith(b"factlab.")]
    if factlab_keys and rng.random() < 0.5:
        key = rng.choice(factlab_keys)
        mutate = _mutate_json if metadata[key].startswith(b"{") else _mutate_bytes
        table = table.replace_schema_metadata(metadata | {key: mutate(metadata[key], rng)})
    else:
        values, rows = table[index].to_pylist(), len(table)
        columns = [[value] * rows for value in (None, "x", -1, float("nan"), [1], True)] + [
            [None, *values[1:]]
        ]
        changed = [table.set_column(index, table.column_names[index], pa.array(column)) for column in columns]
        table = rng.choice([*changed, table.remove_column(index), table.slice(0, 0), table.slice(1)])
    buffer = pa.BufferOutputStream()
    parquet.write_table(table, buffer)
    return buffer.getvalue().to_pybytes()
