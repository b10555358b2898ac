"""The options of `probe exposure`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from ...core.config import Flag
from ...core.corpus import Corpus
from ...core.models.precision import Precision
from ..facts.config import FactSelectionConfig
from ..lama.config import FULL_VOCABULARY, LamaConfig, LamaDataOption


@dataclass(frozen=True, kw_only=True)
class ExposureConfig(FactSelectionConfig):
    help_group = "Corpus"

    corpus: Annotated[
        Corpus | str | Path | Iterable[str] | None,
        Flag(
            "The model's text. Default: the corpus that the run was trained on.", "CORPUS", cli_type=list[str]
        ),
    ] = None
    whole: Annotated[bool, Flag("Count in complete documents, not in the run's training sequences.")] = False
    data: LamaDataOption = None
    # No model is run, so these are not options.
    device: str = field(default="cpu", init=False)
    precision: Precision = field(default="auto", init=False)

    @property
    def lama_config(self) -> LamaConfig:
        """A config that selects the same facts, and needs neither templates nor a word list."""
        return self.select(LamaConfig, protocol="paper", vocab=FULL_VOCABULARY)
