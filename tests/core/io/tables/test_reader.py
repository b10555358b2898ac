import csv
import gzip
import json
import random
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from factlab.core.errors import InputError
from factlab.core.io import limits
from factlab.core.io.tables import read_table, spreadsheets

ROWS = [{"text": "café, then tea", "label": "a"}, {"text": "plain", "label": "b"}]


def read_rows(name, content, columns=("text", "label")):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.values for row in read_table(Path(name), columns).rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"café, then tea",a\nplain,b'),
        ("a.csv", "\ufeffLabel;TEXT \r\na;cafe\u0301, then\xa0tea\r\n;\r\n\r\nb;plain\r\n"),
        ("a.csv", 'My text, by label\n\nid, text, label,,\n1, "café, then tea", a,,\n2, plain, b\n'),
        ("a.csv", "sep=|\ntext|label\ncafé, then tea|a\ntext|label\nplain|b\n"),
        ("a.csv", '\ufefftext,label\n"café, then tea",a\n\ufeff"text","label"\nplain,b,\n'),
        ("a.csv", 'text,label,note\n"café, then tea",a,x,\nplain,b,,\n'),
        ("a.txt", '"text"\t"label"\n"café, then tea"\t"a"\n"plain"\t"b"\n'),
        ("a.TSV.gz", gzip.compress("text\tlabel\ncafé, then tea \ta\nplain\tb\n".encode(), mtime=0)),
        ("a.jsonl", '{"Text": "café, then tea", "label": "a"}\n\n{"label": "b", "text": "plain", "x": []}'),
    ],
)
def test_read_table_accepts_common_dialects(name, content):
    assert read_rows(name, content) == ROWS


def test_read_table_keeps_quotes_of_unquoted_tsv():
    texts = ['"an open quote', "between", 'closed"', '"whole"']
    rows = read_rows("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert [row["text"] for row in rows] == texts


def test_read_table_reads_single_column():
    assert read_rows("a.csv", 'text\n"two\nlines"\n"a ""b"", c"\n', ["text"]) == [
        {"text": "two\nlines"},
        {"text": 'a "b", c'},
    ]
    assert read_rows("a.txt", 'text\n"a" b, c\n', ["text"]) == [{"text": '"a" b, c'}]


@pytest.mark.parametrize("seed", range(30))
def test_read_table_round_trips_csv_writer_output(seed):
    rng, delimiter = random.Random(seed), ",;|\t"[seed % 4]
    # Between tabs, a cell with both of these could be several rows.
    letters = 'ab ,;|"{é' + (rng.choice("\t\n") if delimiter == "\t" else "\t\n")
    rows = [
        {column: "x" + "".join(rng.choices(letters, k=rng.randrange(8))) + "y" for column in ROWS[0]}
        for _ in range(rng.randint(1, 9))
    ]
    with Path("a.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(ROWS[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    assert read_rows("a.csv", Path("a.csv").read_bytes()) == rows
    assert read_rows("a.jsonl", "\n".join(map(json.dumps, rows))) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "texts,label\nx,1", "no column 'text'.*texts, label.*Did you mean texts"),
        ("a.csv", "text,label,Text\nx,1,y", "two columns"),
        ("a.csv", "text,label\nx,1\none, two,1", "line 3: 3 cells"),
        ("a.csv", "text,label,note\nx,1,\nDavis,Jr.,1,", "line 3: 4 cells"),
        ("a.csv", "text,label\nx,1\nlabel,text\n0,y", "line 3: a second header"),
        ("a.jsonl", '{"label": 1, "text": ' + "[" * 1010 + "]" * 1010 + "}", "must be text"),
        ("a.csv", "text,label\nx", "line 2: 1 cells"),
        ("a.csv", 'text,label\nx,1\n"open,1\ny,0', "line 3: a quote"),
        ("a.csv", "text,label\né,1".encode("cp1252"), "line 2: not UTF-8.*--encoding"),
        ("a.jsonl", '{"text": "x"}', "no column 'label'"),
        ("a.jsonl", '{"text": ["x"], "label": 1}', "must be text"),
        ("a.xlsx", "", "as a spreadsheet"),
    ],
)
def test_read_table_error_names_cause(name, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(name, content)


def write_sheet(cells):
    book = openpyxl.Workbook()
    for address, text in cells.items():
        book.active[address] = text
    book.create_sheet("empty")
    book.save("a.xlsx")
    return Path("a.xlsx")


def test_spreadsheet_rows_keep_line_numbers():
    path = write_sheet({"C3": "text", "D3": "label", "C5": "x", "D5": 1879, "C9000": "y"})
    assert read_table(path, ["text", "label"]).rows == [
        (5, {"text": "x", "label": "1879"}),
        (9000, {"text": "y", "label": ""}),
    ]


def test_spreadsheet_error_names_stray_cell():
    with pytest.raises(InputError, match="stray cells"):
        read_table(write_sheet({"A1": "text", "A2": "x", "XFD1048576": "stray"}), ["text"])


def test_spreadsheet_size_is_checked_before_unpacking(monkeypatch):
    path = write_sheet({"A1": "text", "A2": "x"})
    with zipfile.ZipFile(path) as archive:
        monkeypatch.setattr(
            spreadsheets, "MAX_UNPACKED_BYTES", sum(member.file_size for member in archive.filelist) - 1
        )
    with pytest.raises(InputError, match="unpacks to over"):
        read_table(path, ["text"])


def test_parquet_unused_columns_are_listed_but_not_read():
    out_of_range_dates = pd.Series([2**50], dtype="datetime64[s]")
    pd.DataFrame({"Text": ["x"], "when": out_of_range_dates}).to_parquet("a.parquet")
    assert read_table(Path("a.parquet"), ["text"]).rows == [(1, {"text": "x"})]
    with pytest.raises(InputError, match="Its columns: Text, when"):
        read_table(Path("a.parquet"), ["text", "label"])
    with pytest.raises(InputError, match="as Parquet"):
        read_table(Path("a.parquet"), ["when"])


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz", "a.parquet", "a.xlsx"])
@pytest.mark.parametrize(("limit", "maximum"), [("MAX_FILE_ROWS", 99), ("MAX_FILE_CHARACTERS", 399)])
def test_size_limits_apply_to_every_format(monkeypatch, name, limit, maximum):
    frame = pd.DataFrame({"text": ["word"] * 100})
    if name == "a.jsonl.gz":
        frame.to_json(name, orient="records", lines=True)
    else:
        {"a.csv.gz": frame.to_csv, "a.parquet": frame.to_parquet, "a.xlsx": frame.to_excel}[name](name)
    assert len(read_table(Path(name), ["text"]).rows) == 100
    monkeypatch.setattr(limits, limit, maximum)
    with pytest.raises(InputError, match=f"{name} is over {maximum} "):
        read_table(Path(name), ["text"])
