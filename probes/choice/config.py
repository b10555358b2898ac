"""The options that all ranking benchmarks have."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ...core.config import OUTPUT_GROUP, Flag
from ...core.endpoint.config import EndpointConfig
from ...core.errors import InputError
from ..facts.config import FactSelectionConfig, ScoringOption

BenchmarkDataOption = Annotated[
    str | Path | None, Flag("The benchmark's directory. Default: downloaded.", "PATH", group="Data")
]


@dataclass(frozen=True, kw_only=True)
class RankingConfig(EndpointConfig, FactSelectionConfig):
    help_group = "Prompts and scoring"

    scoring: ScoringOption = None
    wrong: Annotated[
        str | Path | None, Flag("Save the wrong answers as CSV.", "FILE", group=OUTPUT_GROUP)
    ] = None

    def validate(self) -> None:
        super().validate()
        local_options = {"--device": self.device, "--precision": self.precision, "--scoring": self.scoring}
        for flag, value in local_options.items():
            if self.endpoint and value not in ("auto", None):
                raise InputError(f"{flag} {value} applies to a local model. Omit it with --endpoint.")
