"""Helpers for the tests of reports."""

from pathlib import Path

_CITIES = ["Paris", "Rome", "Oslo"]


def get_table_scores(report, table):
    """Return the scores of one table, indexed by (key, run)."""
    return report.scores[report.scores["table"] == table].set_index(["key", "run"]).sort_index()


def write_facts(file_name, count):
    """Write a CSV file of `count` facts, and return its name."""
    Path(file_name).parent.mkdir(exist_ok=True)
    rows = (f"thing {index},{_CITIES[index % len(_CITIES)]}\n" for index in range(count))
    Path(file_name).write_text("subject,object\n" + "".join(rows))
    return file_name
