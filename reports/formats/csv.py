"""Tidy CSV: a row for each table, benchmark and run."""

import pandas as pd

from ...core.io.tables import format_csv
from ..scores import MEASURED_SOURCE


def render_csv(scores: pd.DataFrame, sizes: pd.DataFrame, costs: pd.DataFrame, cases: pd.DataFrame) -> str:
    """Return the CSV of a report's DataFrames."""
    other_rows = [
        _melt_metrics("size", sizes, ["parameters", "items_per_second"]),
        _melt_metrics("cost", costs, ["mask_rate", "tokens", "parameters", "seconds"]),
        _flatten_cases(cases),
    ]
    return format_csv(pd.concat([scores, *(rows for rows in other_rows if len(rows))], ignore_index=True))


def _melt_metrics(table: str, summaries: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    rows = summaries[["run", *metrics]].melt("run", var_name="measure").dropna()
    return rows.astype({"value": float}).assign(table=table, source=MEASURED_SOURCE)


def _flatten_cases(cases: pd.DataFrame) -> pd.DataFrame:
    """Return the cases with their rank as `value`, and a numbered column for each element of their lists."""
    rows = cases.rename(columns={"rank": "value"}).astype({"value": float, "row": "Int64"})
    for column, prefix in {"predictions": "prediction_", "probabilities": "probability_"}.items():
        elements = pd.DataFrame(rows.pop(column).tolist()).rename(columns=lambda index: index + 1)
        rows = rows.join(elements.add_prefix(prefix))
    return rows.assign(table="3", probe="lama", measure="rank", source=MEASURED_SOURCE)
