"""The stages that prepare a study's shared inputs and train its runs."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ...core.corpus import Corpus
from ...core.corpus.versions import TEXT_VERSION, build_version_record, read_text_version
from ...core.io.hashing import hash_json
from ...core.training.corpus_reference import read_recorded_commits, save_corpus_reference
from ..api import pretrain, preview, resolve_start_source
from ..masking.phrases import read_phrases
from ..model_init import resolve_tokenizer
from .design import InputSettings, read_frozen_design
from .runs import PlannedRun, plan_runs
from .settings import StudySettings
from .shared_inputs import write_document_sample, write_relevance_table, write_tokenizer
from .stages import Stage

# These options do not affect the trained model, so they may change between invocations.
_NON_DESIGN_OPTIONS = {
    *("log_every", "eval_every", "save_every", "keep_checkpoints", "tensorboard"),
    *("lama_every", "lama_protocol", "lama_limit"),
    *("accumulate", "compile"),
}


class TrainingStages:
    """Builds the stages up to and including pretraining.

    Attributes:
        corpus: The full corpus, from which the tokenizer and the relevance table are built.
        runs: The runs to train, by name.
        skipped_names: The invalid combinations of arm and sweep values, by reason.
    """

    def __init__(self, settings: StudySettings) -> None:
        self._settings = settings
        self._sample_path = settings.study_directory / "slice.jsonl"
        self._tokenizer_directory = settings.study_directory / "tokenizer"
        self._tokenizer_source = str(settings.start_from or settings.tokenizer or self._tokenizer_directory)
        self.relevance_path = settings.study_directory / "relevance.parquet"
        self.corpus = _open_corpus(settings)
        self.runs, self.skipped_names = plan_runs(settings)
        self._input_settings = _build_input_settings(settings, self.corpus)

    def build_design(self) -> dict[str, Any]:
        """Return the settings that determine a model, apart from its arm, sweep values and seed."""
        settings = self._settings
        options = {
            name: value
            for name, value in settings.get_options("pretrain").items()
            if name not in _NON_DESIGN_OPTIONS
        }
        if "phrases" in options:
            options["phrases"] = hash_json(read_phrases(options["phrases"]))[:16]
        return {
            **self._input_settings,
            **asdict(settings.recipe),
            **options,
            "documents": settings.documents,
            **settings.precision_settings,
        }

    def build_stages(self) -> Iterator[Stage]:
        settings, recipe = self._settings, self._settings.recipe
        if settings.documents:
            yield Stage(
                kind="slice",
                name="slice",
                settings={"corpus": self._input_settings["corpus"], "documents": settings.documents},
                run=partial(self._sample_documents, settings.documents),
            )
        if settings.vocab_size:
            yield Stage(
                kind="tokenizer",
                name="tokenizer",
                settings=self._input_settings,
                run=partial(self._train_tokenizer, settings.vocab_size),
            )
        yield Stage(
            kind="relevance",
            name="relevance",
            settings=self._input_settings | {"length": recipe.length, "cut": recipe.cut},
            run=self._build_relevance_table,
        )
        design = self.build_design()
        for run in self.runs.values():
            yield Stage(
                kind="pretrain",
                name=f"pretrain {run.name}",
                settings=design | run.overrides | {"arm": run.arm, "seed": run.seed},
                run=partial(self._train_model, run),
                task=type(run.objective).__name__,
                run_name=run.name,
                validate_inputs=partial(self._validate_start_model, run),
                is_distributed=True,
            )

    def open_training_corpus(self) -> Corpus:
        """Return the text that the runs train on. With `documents`, the `slice` stage must be complete."""
        if not self._settings.documents:
            return self.corpus
        return Corpus(self._sample_path).with_read_options(self.corpus.text_version, {})

    def save_corpus_reference(self) -> None:
        save_corpus_reference(self._settings.study_directory, self.corpus)

    def validate_sweep(self, run_names: Iterable[str]) -> None:
        """Build a batch for each sweep combination, so that none fails after others have been trained."""
        runs = [self.runs[name] for name in run_names]
        runs_by_overrides = {repr(run.overrides): run for run in runs}
        if len(runs_by_overrides) > 1:
            for run in runs_by_overrides.values():
                preview(**self._build_pretrain_arguments(run), examples=1)

    def _sample_documents(self, document_count: int) -> list[Path]:
        write_document_sample(
            self.corpus, document_count, self._sample_path, progress=self._settings.progress
        )
        return [self._sample_path]

    def _train_tokenizer(self, vocab_size: int) -> list[Path]:
        smoothing = self._settings.get_options("pretrain").get("smoothing")
        write_tokenizer(
            self.corpus, vocab_size, smoothing, self._tokenizer_directory, progress=self._settings.progress
        )
        return [self._tokenizer_directory]

    def _build_relevance_table(self) -> list[Path]:
        settings = self._settings
        write_relevance_table(
            self.corpus,
            self._tokenizer_source,
            settings.recipe,
            self.relevance_path,
            progress=settings.progress,
        )
        return [self.relevance_path]

    def _validate_start_model(self, run: PlannedRun) -> None:
        runs_directory = self._settings.runs_directory
        if source := resolve_start_source(self._settings.start_from, None, runs_directory):
            resolve_tokenizer(run.objective, source, None, runs_directory)

    def _train_model(self, run: PlannedRun) -> list[Path]:
        return [pretrain(**self._build_pretrain_arguments(run)).model_folder]

    def _build_pretrain_arguments(self, run: PlannedRun) -> dict[str, Any]:
        settings, options = self._settings, self._settings.get_options("pretrain")
        return {
            "arm": run.arm,
            "corpus": self.open_training_corpus(),
            "tokenizer": None if settings.start_from else self._tokenizer_source,
            "start_from": settings.start_from,
            "relevance": self.relevance_path,
            "seed": run.seed,
            "name": run.name,
            "runs": settings.runs_directory,
            "progress": settings.progress,
            "data": settings.find_probe_data("lama") if options.get("lama_every") else None,
            **asdict(settings.device_config),
            **options,
            **run.overrides,
        }


def _open_corpus(settings: StudySettings) -> Corpus:
    """Return the corpus with the text version and dataset commits with which the study started."""
    design = read_frozen_design(settings.runs_directory)
    text_version = TEXT_VERSION if design is None else read_text_version(design)
    corpus = settings.corpus_config.open_corpus(settings.sources)
    return corpus.with_read_options(text_version, read_recorded_commits(settings.study_directory))


def _build_input_settings(settings: StudySettings, corpus: Corpus) -> dict[str, Any]:
    start = settings.start_from or settings.tokenizer
    if start and Path(start).exists():  # otherwise it is a Hub id
        start = Path(start).resolve()
    input_settings = InputSettings(
        corpus=hash_json(corpus.compute_hashes())[:16],
        start=str(start) if start else None,
        vocab_size=settings.vocab_size,
    )
    return {**input_settings, **build_version_record(corpus.text_version)}
