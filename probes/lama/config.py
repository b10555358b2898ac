"""The options of `probe lama`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from ...core.config import Flag
from ...core.errors import InputError
from ...core.relevance.matching import RelevanceSpec
from ..facts.config import FactSelectionConfig

ProtocolName = Literal["lama", "paper"]
VariantName = Literal["uhn", "negated", "misprimed", "bias"]
SAMPLE = "sample"
FULL_VOCABULARY = "full"

LamaDataOption = Annotated[
    str | Path | None, Flag("LAMA's data directory. Default: downloaded.", "PATH|sample", group="Data")
]


@dataclass(frozen=True, kw_only=True)
class LamaConfig(FactSelectionConfig):
    help_group = "Prompts and candidates"

    data: LamaDataOption = None
    protocol: Annotated[
        ProtocolName, Flag("lama: templates (Petroni et al.). paper: evidence sentences (Sadeq et al.).")
    ] = "lama"
    templates: Annotated[str | Path | None, Flag('JSON Lines with "relation" and "template".', "FILE")] = None
    vocab: Annotated[
        str | Path | None, Flag("Candidate words, one per line, or the full vocabulary.", "FILE|full")
    ] = None
    tilt: Annotated[
        RelevanceSpec | None, Flag("Add ln(rate x weight) from this table to the logits.", "RELEVANCE")
    ] = None
    variant: Annotated[
        VariantName | None,
        Flag("Without guessable facts, negated, misprimed, or without the subject.", group="Variants"),
    ] = None
    variant_data: Annotated[
        str | Path | None,
        Flag("The variant's directory. Default: downloaded or derived.", "PATH", group="Variants"),
    ] = None

    def validate(self) -> None:
        super().validate()
        if self.templates is not None and self.protocol == "paper":
            raise InputError(
                "--protocol paper uses each fact's evidence sentence, so it takes no --templates."
            )
        if self.variant and (self.protocol != "lama" or self.tilt is not None):
            raise InputError("--variant takes neither --protocol paper nor --tilt.")
        if self.variant_data is not None and self.variant in (None, "bias"):
            raise InputError("--variant-data is for uhn, negated and misprimed.")
        if self.templates is not None and self.variant in ("negated", "misprimed"):
            raise InputError(f"--variant {self.variant} has fixed prompts, so it takes no --templates.")
