"""The sections of a report, in document order."""

from .autoprompt import AutoPromptSection
from .base import ReportSection
from .cost import CostSection
from .finetune import FinetuneSection, TransferSection
from .lama.sections import LamaBreakdownSection, LamaMismatchSection, LamaOverviewSection
from .ranking.breakdown import BreakdownSection
from .ranking.calibration import CalibrationSection
from .ranking.section import RankingSection
from .size import SizeSection

SECTIONS: list[ReportSection] = [
    LamaMismatchSection(),
    LamaOverviewSection(),
    SizeSection(),
    CostSection(),
    AutoPromptSection(),
    FinetuneSection(),
    TransferSection(),
    LamaBreakdownSection(),
    RankingSection(),
    BreakdownSection(),
    CalibrationSection(),
]


def list_table_names() -> list[str]:
    """Return the values of `--table` that do not depend on the runs' results."""
    return sorted({name for section in SECTIONS for name in section.table_names})
