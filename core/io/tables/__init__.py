"""Reading tables: delimited text, JSON, Parquet, spreadsheets, DataFrames and Datasets."""

from .cells import clean_list_entry, clean_text
from .columns import Column, TableConfig
from .export import format_csv
from .reader import DataTable, TableRow, TableSource, read_table

__all__ = [
    "Column",
    "DataTable",
    "TableConfig",
    "TableRow",
    "TableSource",
    "clean_list_entry",
    "clean_text",
    "format_csv",
    "read_table",
]
