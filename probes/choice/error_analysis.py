"""The questions that a model answers wrongly: as a DataFrame, in the terminal, and in the `--wrong` file."""

from collections.abc import Sequence
from pathlib import Path

lazy import pandas as pd

from ...core.errors import InputError
from ...core.io.atomic import atomic_write, check_writable
from ...core.io.tables import format_csv
from ...core.records import Result
from ...core.result_schemas import has_context
from ...core.terminal import print_wrapped

_COLUMNS = ["run", "relation", "row", "subject", "prompt", "answer", "prediction", "rank", "probability"]
_HEADER_PREFIX = b"run,relation,row,"
_PRINTED_ROW_COUNT = 5


def wrong_answers(result: Result) -> pd.DataFrame:
    """Return the items whose top option is not a true answer, the least probable answer first."""
    items = result.items[result.items["rank"] > 1].sort_values("probability", kind="stable")
    if has_context(result.settings):
        items = items.assign(prompt=items["statement"])
    items = items.assign(
        run=result.run, answer=items["answers"].map(" | ".join), prediction=items["predictions"].str[0]
    )
    return items[_COLUMNS].reset_index(drop=True)


def print_wrong_answers(result: Result) -> None:
    if (rows := wrong_answers(result)).empty:
        return
    print_wrapped(f"Wrong in {len(rows):,} of {len(result.items):,} prompts; --wrong FILE lists them all.")
    for row in rows[:_PRINTED_ROW_COUNT].itertuples():
        print_wrapped(f"  {row.prompt:.200}  {row.prediction:.80}, not {row.answer:.80}")
    print()


def check_wrong_answers_path(path: Path) -> None:
    """Refuse to overwrite anything but an earlier `--wrong` file, since a typo could name the input."""
    check_writable(path)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_HEADER_PREFIX)) not in (b"", _HEADER_PREFIX):
                raise InputError(f"{path} exists and is not a list of wrong answers. Choose another name.")


def write_wrong_answers(results: Sequence[Result], path: Path) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(
            format_csv(pd.concat(map(wrong_answers, results))), encoding="utf-8", newline=""
        )
