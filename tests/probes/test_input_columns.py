import pandas as pd
import pytest

from factlab.core.io.tables import read_table
from factlab.probes.input_columns import build_input_columns, join_input_columns


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_build_input_columns_keeps_types_in_every_format(suffix):
    frame = pd.DataFrame(
        {"key": list("abc"), "views": [10, 20, 30], "rate": [0.5, None, 1e-07], "zip": ["007", "1", "2"]}
    ).assign(note=["x" * 500, None, "y"])
    frame.to_csv("rows.csv", index=False)
    frame.to_parquet("rows.parquet")
    frame.to_json("rows.jsonl", orient="records", lines=True)
    table = read_table(f"rows.{suffix}", ["key"], keep_cells=True)
    columns = build_input_columns(table, [row.line for row in reversed(table.rows)], ["key"])
    pd.testing.assert_frame_equal(columns, frame.drop(columns="key")[::-1].reset_index(drop=True))


def test_build_input_columns_flattens_objects_and_serializes_lists():
    rows = [{"key": {"text": "a"}, "meta": {"hard": True}, "tags": ["x", 1], "mixed": 1}, {"mixed": "b"}]
    table = read_table(rows, ["key.text"], keep_cells=True)
    columns = build_input_columns(table, [1], ["key.text"])
    assert columns.to_dict("records") == [{"meta.hard": True, "tags": '["x",1]', "mixed": "1"}]


def test_join_input_columns_renames_clashes():
    columns = pd.DataFrame({"correct": ["a"], "input_correct": ["b"], "topic": ["c"]})
    assert join_input_columns(pd.DataFrame({"correct": [True]}), columns).to_dict("records") == [
        {"correct": True, "input_input_correct": "a", "input_correct": "b", "topic": "c"}
    ]
