"""The top-level options of a study, from which its flags, keywords and TOML keys derive."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Ge, Interval

from ...core.config import OUTPUT_GROUP, RUNTIME_GROUP, Config, Flag
from ...core.corpus import DocumentUnit
from ...core.errors import InputError
from ...core.models.precision import Precision
from ...core.options import CORPUS_HELP, SEED_RANGE
from ..config import CORPUS_GROUP, Arm
from ..tokenizer import VOCABULARY_LIMITS

Preset = Literal["smoke", "laptop", "paper"]
ProbeName = Literal["lama", "exposure", "autoprompt", "glue", "squad"]

_CONFIGURATION_GROUP = "Configuration"


def _parse_sweep_flags(assignments: list[str]) -> dict[str, list[str | float]]:
    """Return the values by option name of each `--vary NAME=A,B`."""
    values_by_name: dict[str, list[str | float]] = {}
    for assignment in assignments:
        name, _, joined_values = assignment.partition("=")
        values = values_by_name.setdefault(name, [])
        for text in filter(None, map(str.strip, joined_values.split(","))):
            values.append(float(text) if re.fullmatch(r"\d*\.?\d+", text) else text)
        if not values:
            raise InputError(f"--vary takes a name and values, as in objective=mlm,t5, not {assignment!r}.")
    return values_by_name


@dataclass(frozen=True, kw_only=True)
class StudyConfig(Config):
    """One layer of a study's options. A field that is None takes the value of the layer below it."""

    help_group = "Runs and probes"

    preset: Annotated[
        Preset | None,
        Flag("smoke: minutes, offline. laptop: hours. paper: the full recipe.", group=_CONFIGURATION_GROUP),
    ] = None

    corpus: Annotated[
        str | Path | Sequence[str | Path] | None,
        Flag(f"{CORPUS_HELP} Repeat for several.", "CORPUS", group=CORPUS_GROUP),
    ] = None
    text_column: Annotated[
        str | None, Flag("The corpus's text column. Default: text.", "NAME", group=CORPUS_GROUP)
    ] = None
    document: Annotated[
        DocumentUnit | None,
        Flag("The unit of text that forms one document. Default: auto.", group=CORPUS_GROUP),
    ] = None
    documents: Annotated[int | None, Ge(1)] = None

    start_from: Annotated[
        str | Path | None, Flag("Continue pretraining a Hub id or a directory.", "MODEL", name="--from")
    ] = None
    tokenizer: str | Path | None = None
    vocab_size: Annotated[int | None, Interval(ge=VOCABULARY_LIMITS[0], le=VOCABULARY_LIMITS[1])] = None
    arms: Annotated[
        Arm | Sequence[Arm] | None,
        Flag("An arm. Repeat for several. Default: all five.", "ARM", name="--arm", cli_type=list[str]),
    ] = None
    vary: Annotated[
        Mapping[str, Any] | None,
        Flag(
            "Sweep objective, masking, mask-rate, size and so on. Repeat for all combinations.",
            "NAME=A,B",
            cli_type=list[str],
            parse=_parse_sweep_flags,
        ),
    ] = None
    seeds: Annotated[
        int | Sequence[int] | None,
        Flag("A seed. Repeat for several. Default: 0.", "S", name="--seed"),
        SEED_RANGE,
    ] = None

    probes: ProbeName | Sequence[ProbeName] | None = None
    data: Annotated[
        str | Path | None,
        Flag("A directory with lama, glue, sick and squad. Default: downloaded.", "PATH|sample"),
    ] = None

    pretrain: Mapping[str, Any] | None = None
    lama: Mapping[str, Any] | None = None
    autoprompt: Mapping[str, Any] | None = None
    glue: Mapping[str, Any] | None = None
    squad: Mapping[str, Any] | None = None

    device: Annotated[
        str | None, Flag("Default: auto, which uses every GPU.", "DEVICE", group=RUNTIME_GROUP)
    ] = None
    precision: Annotated[
        Precision | None,
        Flag("The number format of matrix multiplications. Default: auto.", group=RUNTIME_GROUP),
    ] = None
    runs: Annotated[
        str | Path | None, Flag("The study's directory. Default: runs-PRESET.", "DIR", group=OUTPUT_GROUP)
    ] = None
    progress: bool = True


@dataclass(frozen=True)
class StudyArguments(StudyConfig):
    """The parameters of `Study`, and the options of `pretrain study`."""

    file: Annotated[
        str | Path | None,
        Flag(
            "A TOML file. It overrides the preset, and the other options override it.",
            "FILE",
            name="--config",
            group=_CONFIGURATION_GROUP,
        ),
    ] = None
