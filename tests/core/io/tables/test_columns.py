import json
import random
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from factlab.core.errors import InputError
from factlab.core.io.tables import Column, TableConfig, read_table
from factlab.core.io.tables.cells import convert_to_nested

COLUMNS = [Column("name", ["name", "label_text"]), Column("tags", required=False, content="nested")]
ROWS = [{"name": "Zoë", "tags": ["a", "b"]}, {"name": "Ng", "tags": []}]


def read_values(source, columns=COLUMNS, **options):
    return [row.values for row in read_table(source, columns, TableConfig(**options)).rows]


def write_file(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize(
    "build_source",
    [
        lambda: ROWS,
        lambda: pd.DataFrame(ROWS),
        lambda: pd.DataFrame(ROWS).set_index("name"),
        lambda: pd.DataFrame(ROWS).assign(tags=[np.array(["a", "b"]), np.array([])]),
        lambda: datasets.Dataset.from_list(ROWS).with_format("numpy"),
        lambda: datasets.Dataset.from_list(ROWS).class_encode_column("name"),
        lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
        lambda: write_file("a.json", json.dumps(ROWS, indent=2)),
        lambda: write_file("a.csv", pd.DataFrame(ROWS).to_csv()),
        lambda: write_file("a.txt", pd.DataFrame(ROWS).to_csv(sep="\t").encode("utf-16")),
        lambda: write_file("a.csv", 'Label Text,tags\nZoë,"[""a"", ""b""]"\nNg,[]'),
    ],
)
def test_read_table_gives_the_same_rows_from_every_source(build_source):
    assert read_values(build_source()) == ROWS


def test_read_table_takes_missing_values_of_dataframes_as_empty():
    table = pd.DataFrame({"name": pd.array([1879, None], "Int64"), "tags": [pd.NaT, np.nan]})
    assert read_values(table) == [{"name": "1879", "tags": ""}, {"name": "", "tags": ""}]


def test_column_option_overrides_default_names():
    rows = [{"name": "id", "Item": {"Label": "x"}, "tags": "y"}]
    assert read_values(rows, columns=COLUMNS) == [{"name": "id", "tags": "y"}]
    table = read_table(rows, COLUMNS, TableConfig(columns=["name=item.label", "tags="]), keep_unused=True)
    assert table.rows == [(1, {"name": "x", "tags": ""})]
    assert table.unused == {"name": {1: "id"}, "tags": {1: "y"}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no column 'name'. Its columns: Item_Label, Tags. .*--column name=NAME"),
        ({"columns": {"name": "ItemLabl"}}, "no column 'ItemLabl'.*Did you mean Item_Label"),
        ({"columns": ["name=Item_Label", "tags=other"]}, "no column 'other'"),
        ({"columns": ["nom=Item_Label"]}, "no role 'nom' here. The roles: name, tags"),
        ({"columns": ["name"]}, "ROLE=NAME"),
        ({"encoding": "rot13"}, "not a text encoding"),
    ],
)
def test_invalid_table_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        read_table(write_file("a.jsonl", '{"Item_Label": "x", "Tags": 1}'), COLUMNS, TableConfig(**options))


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "Zoë"), ("shift_jis", "東京"), ("cp1251", "Юг")])
def test_code_pages_need_the_encoding_option(encoding, name):
    path = write_file("a.csv", f"name\n{name}\n".encode(encoding))
    with pytest.raises(InputError, match=r"line 2: .*--encoding"):
        read_values(path)
    assert read_values(path, encoding=encoding) == [{"name": name, "tags": ""}]


@pytest.mark.parametrize("seed", range(20))
def test_printed_lists_round_trip(seed):
    rng = random.Random(seed)
    items = [
        "x" + "".join(rng.choices("a'\"\\,|[] é.", k=rng.randrange(6))) + "y" for _ in range(1 + seed % 4)
    ]
    for text in (json.dumps(items), str(items), str(tuple(items)), str(np.array(items))):
        assert convert_to_nested(text) == items
    assert convert_to_nested(str([items, items[:1]])) == [items, items[:1]]


def test_bracketed_titles_stay_text_and_truncated_lists_are_refused():
    for title in ("[untitled]", "(What's the Story) Morning Glory?", "[REC]"):
        assert convert_to_nested(title) == title
    with pytest.raises(ValueError, match="cut off"):
        convert_to_nested(str(np.array(["a"] * 2000)))


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        (["a,b,c", "Davis, Jr.,d", "e,f"], 3),
        (["a,b,c", "e,f,g", "h,Washington, D.C."], 4),
        (["a, b, c", "e, f"], None),
        (["a,b,", "c, d,e", "f,g,"], 3),
        (['a,"b, c",d', "e,f"], None),
    ],
)
def test_unquoted_comma_that_fills_an_optional_column_is_refused(rows, line):
    path = write_file("a.csv", "\n".join(["subject,object,aliases", *rows]))
    columns = ["subject", "object", Column("aliases", required=False)]
    if line is None:
        assert len(read_values(path, columns)) == len(rows)
    else:
        with pytest.raises(InputError, match=f"line {line}: .* double quotes"):
            read_values(path, columns)
