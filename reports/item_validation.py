"""Validation of the columns of a result's items.

Checksums do not detect invalid values in a Parquet file that another program has rewritten.
"""

import math
import re

lazy import pyarrow as pa
lazy from pyarrow import ChunkedArray

MAX_PROPORTION = 1 + 1e-6

_TEXT_COLUMNS = {
    "dataset",
    "relation",
    "subject",
    "object",
    "prompt",
    "contrast_prompt",
    "split",
    "uuid",
    "question",
    "statement",
}
_LIST_ELEMENT_TYPES = {"answers": "string", "predictions": "string", "probabilities": "float64"}
_PROPORTION_COLUMN = re.compile(
    r"(.+_)?(p@1|p@10|mrr|accuracy)|f1|correct|consistency|same_top|chance|majority"
    r"|recall@\d+|confidence|agreement|abstained|echo"
)
_MIN_VALUES = {"row": 0, "rank": 1, "together": 0, "evidence_seen": 0, "probability": 0}
_NULLABLE_COLUMNS = {"rank", "probability", "together", "evidence_seen", "confidence", "agreement"}


def is_valid_column(name: str, column: ChunkedArray, *, is_metric: bool = False) -> bool:
    """Return whether `column` has the type and the range that its name implies. A metric must be finite."""
    if column.null_count and name not in _NULLABLE_COLUMNS:
        return False
    try:
        if name in _MIN_VALUES:
            return _is_in_range(column, _MIN_VALUES[name], math.inf)
        if _PROPORTION_COLUMN.fullmatch(name):
            return _is_in_range(column, 0, MAX_PROPORTION)
        if is_metric:
            return _is_in_range(column, -math.inf, math.inf)
        if name in _LIST_ELEMENT_TYPES:
            column.cast(pa.large_list(pa.type_for_alias(_LIST_ELEMENT_TYPES[name])))
    except pa.ArrowException:
        return False
    return name not in _TEXT_COLUMNS or column.type in (pa.string(), pa.large_string())


def _is_in_range(column: ChunkedArray, minimum: float, exclusive_maximum: float) -> bool:
    values = column.drop_null().cast(pa.float64()).to_numpy()
    return bool(((values >= minimum) & (abs(values) < exclusive_maximum)).all())
