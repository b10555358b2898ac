import random
import zipfile
from datetime import date, datetime, time

import openpyxl
import pytest
import xlwt

from factlab.core.errors import InputError
from factlab.core.io.tables import Column, read_table
from factlab.core.io.tables.number_formats import apply_number_format

COLUMNS = [Column("name"), Column("tags", required=False, content="nested")]


def read_values(path, columns=COLUMNS):
    return [row.values for row in read_table(path, columns).rows]


DISPLAYED = [
    (0.125, "0%", "13%"),
    (0.0725, "0.0%", "7.3%"),
    (2.5, "0.00", "2.50"),
    (2.5, "#.##", "2.5"),
    (501, "00000", "00501"),
    (1234567, "#,##0", "1,234,567"),
    (-1200, '"$"#,##0_);[Red]\\("$"#,##0\\)', "($1,200)"),
    (-3, '0" km"', "-3 km"),
    (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
    (1879, "General", "1879"),
    (0.1 + 0.2, "General", "0.3"),
    (True, "General", "TRUE"),
    (date(1989, 11, 9), "mmmm yyyy", "November 1989"),
    (date(1989, 11, 9), "[$-409]ddd\\,\\ d\\ mmm\\ yy;@", "Thu, 9 Nov 89"),
    (date(1989, 11, 9), "DD.MM.YYYY", "09.11.1989"),
    (datetime(1989, 11, 9, 18, 5), "yyyy-mm-dd hh:mm", "1989-11-09 18:05"),
    (time(18, 5), "h:mm AM/PM", "6:05 PM"),
]


def write_xlsx(cells):
    book = openpyxl.Workbook()
    book.active["B2"] = "name"
    for row, (value, number_format, *_) in enumerate(cells, start=3):
        book.active.cell(row, 2, value).number_format = number_format
    book.save("a.xlsx")
    return "a.xlsx"


def write_xls(cells):
    book = xlwt.Workbook()
    sheet = book.add_sheet("facts")
    sheet.write(1, 1, "name")
    for row, (value, number_format, *_) in enumerate(cells, start=2):
        sheet.write(row, 1, value, xlwt.easyxf(num_format_str=number_format))
    book.save("a.xls")
    return "a.xls"


@pytest.mark.parametrize("write_book", [write_xlsx, write_xls])
def test_spreadsheet_cells_are_read_as_displayed(write_book):
    path = write_book(DISPLAYED)
    assert [row["name"] for row in read_values(path)] == [text for *_, text in DISPLAYED]
    assert read_values(path, [Column("name", content="value")])[0] == {"name": "0.125"}


@pytest.mark.parametrize(
    ("value", "number_format"),
    [
        (0.5, "# ?/?"),
        (1e6, "0.00E+00"),
        (1e6, "#,##0,"),
        (date(1989, 11, 9), "mm-dd-yy"),
        (date(1989, 11, 9), "[$-407]mmmm"),
    ],
)
def test_unsupported_number_format_names_its_cell(value, number_format):
    with pytest.raises(InputError, match="cell B4: the format"):
        read_values(write_xlsx([(1, "0"), (value, number_format)]))


@pytest.mark.parametrize("seed", range(10))
def test_number_formats_match_python_formatting(seed):
    value = random.Random(seed).uniform(-1e5, 1e5)
    assert apply_number_format(value, "#,##0.00") == f"{value:,.2f}"
    assert apply_number_format(value, "0.0%") == f"{value:.1%}"


def test_ods_cells_are_read_as_displayed_and_merged():
    names = ("office", "table", "text")
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in names
    )

    def format_cell(text, attributes='office:value-type="string"'):
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    merged = format_cell(
        "40 %", 'office:value-type="percentage" office:value="0.4" table:number-rows-spanned="2"'
    )
    rows = '<table:table-row table:number-rows-repeated="3"><table:table-cell/></table:table-row>' + "".join(
        f'<table:table-row><table:table-cell table:number-columns-repeated="2"/>{first}{format_cell(text)}'
        "</table:table-row>"
        for first, text in [
            (format_cell("name"), "tags"),
            (merged, "a"),
            ("<table:covered-table-cell/>", "b"),
        ]
    )
    body = f'<office:spreadsheet><table:table table:name="facts">{rows}</table:table></office:spreadsheet>'
    body = f"<office:body>{body}</office:body>"
    with zipfile.ZipFile("a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}>{body}</office:document-content>",
        )
    assert read_values("a.ods") == [{"name": "40 %", "tags": tags} for tags in "ab"]
