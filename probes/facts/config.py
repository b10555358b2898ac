"""The options that select facts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from ...core.config import Flag
from ...core.errors import InputError
from ...core.models.kinds import MaskedScoring
from ...core.options import LimitOption
from ..config import ProbeConfig

ScoringOption = Annotated[
    MaskedScoring | None,
    Flag("How a masked model or ELECTRA scores an answer. Default: within-word; masks in ParaRel and mLAMA."),
]


@dataclass(frozen=True, kw_only=True)
class FactSelectionConfig(ProbeConfig):
    help_group = "Data"

    relations: Annotated[
        str | Sequence[str] | None, Flag("Only these relations or datasets, such as P19,P36.", "NAMES")
    ] = None
    limit: LimitOption = None

    @property
    def relation_names(self) -> list[str] | None:
        """`relations` as a list, with each entry split at its commas."""
        if self.relations is None:
            return None
        joined_names = self.relations if isinstance(self.relations, str) else ",".join(self.relations)
        return [name.strip() for name in joined_names.split(",") if name.strip()]

    @property
    def relations_flag(self) -> str | None:
        """`relations` as the value of one `--relations`."""
        return None if self.relation_names is None else ",".join(self.relation_names)

    def validate(self) -> None:
        super().validate()
        if self.relation_names == []:
            raise InputError("--relations names no relation. Give names such as P19,P36, or omit it.")
