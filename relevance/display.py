"""Prints a relevance table, a sentence and a PMI matrix in the terminal."""

import numpy as np
from pandas import DataFrame
from rich.table import Table
from rich.text import Text

from ..core.relevance.table import RelevanceTable
from ..core.terminal import create_console, create_table, fits_terminal, print_table, print_wrapped
from .colors import compute_intensities, format_token, interpolate_color

_HISTOGRAM_BINS = 7
_MAX_BAR_WIDTH = 30


def format_summary(table: RelevanceTable) -> str:
    """Return one paragraph with the corpus's size, the tokenizer and the mean rate."""
    corpus = table.corpus
    language_rates = ", ".join(
        f"{language['mean_rate']:.4f} in {name}" for name, language in corpus.get("languages", {}).items()
    )
    ceiling = "none" if table.ceiling is None else f"{table.ceiling:.4g}"
    unknown_fraction = table.tokenizer.compute_special_fraction(table.tokens["count"].to_numpy())
    return (
        f"{corpus['tokens']:,} tokens ({unknown_fraction:.2%} unknown) in {corpus['documents']:,} documents "
        f"({corpus['blank_documents']:,} blank ones skipped), by {table.tokenizer.name}. "
        f"Mean rate {table.mean_rate:.4f}, {language_rates or f'ceiling {ceiling}'}."
    )


def compute_rate_histogram(table: RelevanceTable) -> list[dict[str, float]]:
    """Return equal-width bins of rates, each with its number of token types and fraction of the corpus."""
    min_rate, max_rate = table.settings.rate_range
    rows = table.tokens[(table.tokens["count"] > 0) & (table.tokens["rate"] >= min_rate)]
    edges = np.linspace(min_rate, max_rate, _HISTOGRAM_BINS + 1 if max_rate > min_rate else 2)
    type_counts = np.histogram(rows["rate"], edges)[0]
    fractions = np.histogram(rows["rate"], edges, weights=rows["count"])[0] / table.corpus["tokens"]
    return [
        {"from": float(start), "to": float(stop), "types": int(type_count), "share": float(fraction)}
        for start, stop, type_count, fraction in zip(edges, edges[1:], type_counts, fractions, strict=False)
    ]


def print_overview(table: RelevanceTable, top: int) -> None:
    """Print the summary, the `top` most and least informative words, and the histogram of rates."""
    print_wrapped(format_summary(table))
    ranked = table.ranked()
    _print_rows(table, "Most informative", ranked[:top])
    _print_rows(table, "Least informative", ranked[::-1][:top])
    histogram = _create_numeric_table("Rate", "Types", "Of the corpus")
    histogram.add_column()
    for rate_bin in compute_rate_histogram(table):
        histogram.add_row(
            f"{rate_bin['from']:.3f}-{rate_bin['to']:.3f}",
            f"{rate_bin['types']:,}",
            f"{rate_bin['share']:.1%}",
            "█" * round(rate_bin["share"] * _MAX_BAR_WIDTH),
        )
    print()
    print_table(histogram)


def print_sentence(table: RelevanceTable, rows: DataFrame) -> None:
    """Print a sentence's tokens, redder for a higher rate and weight, and then their rows."""
    words = [
        _highlight(format_token(table, token), intensity)
        for token, intensity in zip(rows["token"], compute_intensities(table, rows), strict=True)
    ]
    create_console().print(Text(" ").join(words))
    _print_rows(table, "Token", rows)


def print_matrix(table: RelevanceTable, matrix: DataFrame) -> None:
    """Print a PMI matrix as a heat map, with its values if they fit the terminal."""
    heat_map = _build_heat_map(table, matrix, show_values=True)
    if not fits_terminal(heat_map):
        heat_map = _build_heat_map(table, matrix, show_values=False)
    print()
    print_table(heat_map)


def _build_heat_map(table: RelevanceTable, matrix: DataFrame, *, show_values: bool) -> Table:
    values = matrix.to_numpy()
    max_magnitude = np.abs(values).max() or 1
    heat_map = Table(box=None, padding=0, pad_edge=False)
    heat_map.add_column("PMI", justify="left")
    for number in range(1, len(values) + 1):
        heat_map.add_column(str(number) if show_values else "", justify="right")
    heat_map.add_column("Sum", justify="right")
    for number, (token, row) in enumerate(zip(matrix.index, values, strict=True), start=1):
        cells = [_highlight(f"{value:5.1f}" if show_values else "  ", value / max_magnitude) for value in row]
        heat_map.add_row(f"{number:>2} {format_token(table, token)} ", *cells, f"{row.sum():8.1f}")
    return heat_map


def _print_rows(table: RelevanceTable, title: str, rows: DataFrame) -> None:
    listing = _create_numeric_table(title, "Count", "Relevance", "Rate", "Weight")
    for row, intensity in zip(rows.to_dict("records"), compute_intensities(table, rows), strict=True):
        listing.add_row(
            format_token(table, row["token"]),
            f"{row['count']:,}",
            f"{row['relevance']:.1f}",
            _highlight(f"{row['rate']:.3f}", intensity),
            _highlight(f"{row['weight']:.2f}", intensity),
        )
    print()
    print_table(listing)


def _create_numeric_table(label_header: str, *numeric_headers: str) -> Table:
    table = create_table(label_header)
    for header in numeric_headers:
        table.add_column(header, justify="right")
    return table


def _highlight(text: str, intensity: float) -> Text:
    return Text(text, style=f"#000000 on {interpolate_color(intensity)}")
