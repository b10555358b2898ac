"""A study's resolved settings: a preset, overridden by a TOML file, overridden by arguments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from ...core.config import expand_arguments
from ...core.corpus.sources import split_language
from ...core.errors import InputError
from ...core.options import CorpusConfig, DeviceConfig
from ...probes.autoprompt.config import AutoPromptConfig
from ...probes.data_directory import find_benchmark_directory
from ...probes.finetune.config import FinetuneConfig
from ...probes.lama.config import SAMPLE, LamaConfig
from ...reports.config import MAX_RUNS
from ..config import Arm, PretrainConfig, PretrainRecipe
from .config import Preset, ProbeName, StudyArguments, StudyConfig
from .layers import merge_layer, parse_layer, read_layer
from .tables import COMMAND_TABLES, get_top_level_specs

_PRESETS_DIRECTORY = Path(__file__).with_name("presets")
_SAMPLE_CORPUS = Path(__file__).with_name("sample") / "corpus.txt"
_DATA_SUBDIRECTORIES = {
    "lama": "lama",
    "exposure": "lama",
    "autoprompt": "sick",
    "glue": "glue",
    "squad": "squad",
}


@dataclass(frozen=True, kw_only=True)
class StudySettings(StudyConfig):
    """The result of merging all layers. The properties supply the defaults of options that no layer sets.

    Construction validates every command's options, so that no stage fails on them hours into the study.
    """

    def validate(self) -> None:
        super().validate()
        self._validate_corpus()
        self._validate_model()
        self._validate_runs()
        PretrainConfig(**self.get_options("pretrain"))
        LamaConfig(**self.get_options("lama"))
        for task in self.get_tasks("autoprompt"):
            AutoPromptConfig(task=task, **self.get_options("autoprompt"))
        for probe in ("glue", "squad"):
            FinetuneConfig(runs=self.runs_directory, **self.get_options(probe))

    def _validate_corpus(self) -> None:
        if not self.sources:
            raise InputError(f"The {self.preset} study needs --corpus: files, directories or hf:NAME.")
        if self.documents and any(split_language(source)[0] for source in self.sources):
            raise InputError("A sample of documents would mix the corpus's languages. Omit `documents`.")

    def _validate_model(self) -> None:
        size = self.get_options("pretrain").get("size")
        if self.start_from and {"size", "architecture"} & self.sweep.keys():
            raise InputError("A study with --from cannot vary the size or the architecture.")
        if [self.start_from, self.tokenizer, self.vocab_size].count(None) != 2:
            raise InputError("Set exactly one of `from`, `tokenizer` and `vocab_size`.")
        if self.start_from is not None and size is not None:
            raise InputError("Set `from` or `size`, not both.")
        if not (self.start_from or size):
            raise InputError("A study from scratch needs `size` under [pretrain].")

    def _validate_runs(self) -> None:
        if not (self.arm_names and self.seed_values):
            raise InputError("A study needs at least one arm and one seed.")
        for name, values in self.sweep.items():
            if not values:
                raise InputError(f"[vary] {name} needs at least one value.")
        run_count = len(self.arm_names) * math.prod(map(len, self.sweep.values()))
        if run_count > MAX_RUNS:
            raise InputError(f"Arms times sweep combinations must be at most {MAX_RUNS}, not {run_count:,}.")

    @property
    def runs_directory(self) -> Path:
        return Path(self.runs or f"runs-{self.preset}").expanduser()

    @property
    def study_directory(self) -> Path:
        """The directory of the files that all runs share."""
        return self.runs_directory / "study"

    @property
    def corpus_names(self) -> list[str]:
        """The corpus's sources as the user wrote them."""
        return list(map(str, _get_values(self.corpus, default=())))

    @property
    def sources(self) -> list[str]:
        """The corpus's sources, with the built-in corpus's path for `sample`."""
        return [str(_SAMPLE_CORPUS) if name == SAMPLE else name for name in self.corpus_names]

    @property
    def arm_names(self) -> list[Arm]:
        return _get_values(self.arms, default=get_args(Arm))

    @property
    def seed_values(self) -> list[int]:
        return _get_values(self.seeds, default=[0])

    @property
    def probe_names(self) -> list[ProbeName]:
        return _get_values(self.probes, default=get_args(ProbeName))

    @property
    def sweep(self) -> dict[str, list[Any]]:
        """The values of each pretraining option that varies."""
        return dict(self.vary or {})

    @property
    def corpus_config(self) -> CorpusConfig:
        return CorpusConfig(**_drop_unset(text_column=self.text_column, document=self.document))

    @property
    def device_config(self) -> DeviceConfig:
        return DeviceConfig(**_drop_unset(device=self.device, precision=self.precision))

    @property
    def precision_settings(self) -> dict[str, str]:
        """The entry for a stage's stored settings. It is empty if the machine selects the precision."""
        precision = self.device_config.precision
        return {} if precision == "auto" else {"precision": precision}

    @property
    def recipe(self) -> PretrainRecipe:
        """The pretraining recipe, before any sweep."""
        config = PretrainConfig(**self.get_options("pretrain"))
        return config.resolve_recipe(config.size)

    def get_options(self, table_name: str) -> dict[str, Any]:
        """Return a table's options, as keywords of the command's config class."""
        table = getattr(self, table_name) or {}
        return {key: value for key, value in table.items() if key != "tasks"}

    def get_tasks(self, probe: str) -> list[Any]:
        """Return the probe's tasks, which for LAMA are protocols. A probe that is not run has none."""
        if probe not in self.probe_names:
            return []
        table = getattr(self, probe) or {}
        return list(dict.fromkeys(table.get("tasks", get_args(COMMAND_TABLES[probe].task_type))))

    def find_probe_data(self, probe: str, task: str = "") -> str | None:
        """Return the probe's `data` option: an absolute path, `sample`, or None to download the data."""
        if self.data is None:
            return None
        if self.data == SAMPLE:
            return SAMPLE
        parent = Path(self.data).expanduser()
        subdirectory = "glue" if task == "sst2" else _DATA_SUBDIRECTORIES[probe]
        directory = find_benchmark_directory(parent, subdirectory)
        if directory == parent:
            raise InputError(
                f"There is no directory {parent / subdirectory}, which probe {probe} needs. --data takes a "
                "parent directory of lama, glue, sick and squad. To skip a probe, set `probes` in --config."
            )
        return str(directory.resolve())


def _get_values(value: Any, *, default: Sequence[Any]) -> list[Any]:
    if value is None:
        return list(default)
    return [value] if isinstance(value, str | Path | int) else list(value)


def _drop_unset(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


@expand_arguments(StudyArguments)
def load_study_settings(arguments: StudyArguments) -> StudySettings:
    """Merge and validate a study's options. Keywords override `file`, which overrides the preset.

    The keywords are the file's keys, with `start_from` for `from`. These have no flag:

        documents: The size of the random sample of documents to train on. Default: all.
        tokenizer: The tokenizer for training from scratch.
        vocab_size: The size of a tokenizer that the study trains instead.
        probes: The probes to run. Default: all.
        pretrain, lama, autoprompt, glue, squad: A dictionary of that command's options.
    """
    keywords = _drop_unset(**{name: getattr(arguments, name) for name in get_top_level_specs()})
    layers = [parse_layer(keywords)]
    if arguments.file is not None:
        layers.insert(0, read_layer(Path(arguments.file).expanduser()))
    presets = [layer["preset"] for layer in layers if "preset" in layer]
    if not presets:
        raise InputError(f"Choose a --preset: {', '.join(get_args(Preset))}.")

    merged = read_layer(_PRESETS_DIRECTORY / f"{presets[-1]}.toml")
    for layer in layers:
        merge_layer(merged, layer)
    try:
        return StudySettings(**merged, progress=arguments.progress)
    except InputError as error:
        if arguments.file is None:
            raise
        raise InputError(f"With {arguments.file}: {error}") from error
