"""Builds a report from the registered sections."""

from collections.abc import Sequence, Set

from ..core.errors import InputError
from .config import ReportConfig
from .document import DocumentSection
from .formats.inline import strip_markup
from .report import Report
from .run_groups import RunGroups
from .sections.base import ReportContext
from .sections.registry import SECTIONS


class ReportBuilder:
    def __init__(self, run_names: Sequence[str], config: ReportConfig, table_names: Set[str] | None) -> None:
        """`table_names` are the requested values of `--table`. None requests every table."""
        self._context = ReportContext(RunGroups(run_names, config), config, table_names)

    def build(self) -> Report:
        """Return the report, or raise `InputError` if a table is unknown or none has results."""
        self._check_table_names()
        parts: list[DocumentSection] = []
        postponed_parts: list[DocumentSection] = []
        for section in SECTIONS:
            if section.is_requested(self._context):
                target = postponed_parts if section.is_summary and not parts else parts
                target.extend(section.build(self._context))
        parts += postponed_parts
        if not any(part.has_results for part in parts):
            raise InputError(self._describe_missing_results(parts))
        return Report(self._context.groups, parts)

    def _check_table_names(self) -> None:
        known_names = {name for section in SECTIONS for name in section.list_table_names(self._context)}
        if unknown_names := (self._context.table_names or set()) - known_names:
            raise InputError(f"--table takes {', '.join(sorted(known_names))}, not {min(unknown_names)!r}.")

    def _describe_missing_results(self, parts: Sequence[DocumentSection]) -> str:
        if error_messages := [part.error_message for part in parts if part.error_message]:
            return error_messages[0]
        if notes := [strip_markup(note) for part in parts for note in part.notes]:
            return " ".join(notes)
        protocol = self._context.config.protocol
        scope = f" under the {protocol} protocol" if protocol else ""
        if self._context.table_names:
            scope += " in the requested tables"
        labels = ", ".join(group.label for group in self._context.groups)
        return f"There is no result{scope} for {labels}. Run a probe, such as probe lama, first."
