"""The interface of a report section."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Set
from typing import Any, ClassVar

from ..config import ReportConfig
from ..document import DocumentSection
from ..run_groups import RunGroups


class ReportContext:
    """What the sections of one report share."""

    def __init__(self, groups: RunGroups, config: ReportConfig, table_names: Set[str] | None) -> None:
        self.groups = groups
        self.config = config
        self.table_names = table_names  # the values of `--table`; None requests every table
        self._cache: dict[Callable[[ReportContext], Any], Any] = {}

    def is_requested(self, *table_names: str) -> bool:
        """Return whether any of these tables is requested."""
        return self.table_names is None or not self.table_names.isdisjoint(table_names)

    def compute_once[Value](self, function: Callable[[ReportContext], Value]) -> Value:
        """Return `function(self)`, cached for the other sections that need it."""
        if function not in self._cache:
            self._cache[function] = function(self)
        return self._cache[function]


class ReportSection(ABC):
    """Builds the tables for some values of `--table`. `score_sections` has the standard layouts.

    `report --help` imports every section, so a section must import pandas, pyarrow and matplotlib lazily.
    """

    table_names: ClassVar[tuple[str, ...]]  # any of these requests the section
    # A summary repeats other sections' scores, so it moves to the end if no section precedes it.
    is_summary: ClassVar[bool] = False

    def list_table_names(self, context: ReportContext) -> Iterable[str]:
        """Return `table_names`, and any other names that depend on the runs' results."""
        return self.table_names

    def is_requested(self, context: ReportContext) -> bool:
        return context.is_requested(*self.list_table_names(context))

    @abstractmethod
    def build(self, context: ReportContext) -> Iterable[DocumentSection]:
        """Return or yield its part of the document, which is empty if the runs have no results for it."""
