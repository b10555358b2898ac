"""The summary and the model card that are saved with a compressed model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import orjson

from ...core.markdown import escape_markdown, format_table

FORMAT_VERSION = 1
SUMMARY_FILE = "shrinking.json"

_PARAMETER_LABELS = {
    "parameters_before": "Parameters before",
    "parameters": "Parameters stored",
    "free_parameters": "Free parameters (not zeroed or factorized)",
}


class ShrinkSummary(TypedDict):
    start: str  # a description of the source model
    settings: dict[str, Any]  # the fields of `PruningConfig`, "start" and "kept_layers"
    fingerprint: str
    parameters_before: int
    parameters: int
    free_parameters: int


def write_summary(directory: Path, run_name: str, summary: ShrinkSummary) -> None:
    """Write `SUMMARY_FILE` and README.md into the model's `directory`."""
    content = {"format": FORMAT_VERSION, **summary}
    (directory / SUMMARY_FILE).write_bytes(orjson.dumps(content, option=orjson.OPT_INDENT_2))
    (directory / "README.md").write_text(_build_model_card(run_name, summary), encoding="utf-8")


def format_parameter_counts(summary: Mapping[str, Any]) -> list[list[str]]:
    """Return table rows of a label and a count."""
    return [[label, f"{summary[key]:,}"] for key, label in _PARAMETER_LABELS.items()]


def _build_model_card(run_name: str, summary: ShrinkSummary) -> str:
    setting_rows = [
        [key.replace("_", " "), str(value)] for key, value in summary["settings"].items() if value is not None
    ]
    paragraphs = [
        "---\nlibrary_name: transformers\npipeline_tag: fill-mask\ntags:\n- factlab\n---",
        f"# {escape_markdown(run_name)}",
        f"{escape_markdown(summary['start'])}, shrunk with factlab and not trained since. "
        "It loads with `AutoModelForMaskedLM`.",
        format_table(["Size", "Value"], format_parameter_counts(summary)),
        format_table(["Setting", "Value"], setting_rows),
    ]
    return "\n\n".join(paragraphs) + "\n"
