"""The labels and colors of tokens, shared by the terminal and the figures."""

import numpy as np
from pandas import DataFrame

from ..core.logs import escape_unprintable
from ..core.relevance.table import RelevanceTable

PALETTE = ("#4393c3", "#f7f7f7", "#ef6548")  # blue, white and red; all light enough for black text


def interpolate_color(intensity: float) -> str:
    """Return a hex color: blue for -1, white for 0 and red for 1."""
    channels = zip(*(bytes.fromhex(color[1:]) for color in PALETTE), strict=True)
    return "#" + bytes(round(np.interp(intensity, [-1, 0, 1], levels)) for levels in channels).hex()


def compute_intensities(table: RelevanceTable, rows: DataFrame) -> np.ndarray:
    """Return each row's position between the lowest rate and weight (0) and the highest (1)."""
    ranges = {"weight": table.settings.weight_range, "rate": table.settings.rate_range}
    for column, (low, high) in ranges.items():
        if high > low:
            return ((rows[column].to_numpy() - low) / (high - low)).clip(0, 1)
    return np.zeros(len(rows))


def format_token(table: RelevanceTable, token: str) -> str:
    """Return `token` as text, or in the vocabulary's spelling if it is a space or part of a character."""
    text = table.tokenizer.decode_token(token)
    is_readable = text and "\N{REPLACEMENT CHARACTER}" not in text
    return escape_unprintable(text if is_readable else token)
