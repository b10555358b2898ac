"""Estimates a stage's run time from its FLOP count and this machine's matrix multiplication speed."""

import math
import time
from functools import cached_property
from typing import Any, NamedTuple

lazy import torch

from ...core.models.precision import resolve_device, resolve_precision
from ...core.models.source import ModelSource
from ...core.training.directory import TrainingDirectory
from ...core.training.state import TrainingState
from ...probes.autoprompt.config import AutoPromptConfig
from ...probes.finetune.config import GLUE_RECIPE, SQUAD_RECIPE, FinetuneConfig
from ...probes.lama.config import SAMPLE, LamaConfig
from ...probes.lama.names import select_relations
from ...probes.lama.official import RELEASE
from ..config import MODEL_DIMENSIONS
from .settings import StudySettings
from .stages import Stage
from .training_stages import TrainingStages


class _DatasetSize(NamedTuple):
    row_count: float
    tokens_per_row: float


class _ModelShape(NamedTuple):
    layer_count: int
    width: int
    vocabulary_size: int


class _Workload(NamedTuple):
    """The tokens through the transformer layers and through the output layer, in forward-pass equivalents."""

    body_tokens: float
    head_tokens: float
    step_count: float


# The official training sets. The token counts are approximate.
_TRAINING_SET_SIZES = {
    "cola": _DatasetSize(8_551, 12),
    "sst2": _DatasetSize(67_349, 14),
    "mrpc": _DatasetSize(3_668, 53),
    "stsb": _DatasetSize(5_749, 28),
    "qqp": _DatasetSize(363_846, 31),
    "mnli": _DatasetSize(392_702, 40),
    "qnli": _DatasetSize(104_743, 50),
    "rte": _DatasetSize(2_490, 66),
    "wnli": _DatasetSize(635, 37),
    "v1": _DatasetSize(87_599, 172),
    "v2": _DatasetSize(130_319, 172),
}
_SAMPLE_ROW_COUNT = 24
_SAMPLE_FACT_COUNT = 200
_LAMA_PROMPT_TOKENS = {"lama": 12, "paper": 36}
_AUTOPROMPT_TOKENS = 32
_TOKENS_PER_WORD = 1.3
_SAMPLED_CHARACTERS = 4_000_000
_DEFAULT_VOCABULARY_SIZE = 30_000

_TEXT_TOKENS_PER_SECOND = {"slice": 2e7, "tokenizer": 1e6, "relevance": 3e6, "exposure": 5e6}
_STAGE_OVERHEAD_SECONDS = 0.4  # loading, validation and saving
_STEP_OVERHEAD_SECONDS = 0.01
_TRAINING_COST = 3  # a forward and a backward pass, relative to a forward pass
# The fraction of the peak matrix multiplication speed that a full model reaches.
_CPU_UTILIZATION = 0.6
_GPU_UTILIZATION = 0.35


class StageTimeEstimator:
    def __init__(self, settings: StudySettings, training: TrainingStages, process_count: int) -> None:
        self._settings = settings
        self._training = training
        self._process_count = process_count
        self._device = resolve_device(settings.device_config.device)
        self._precision = resolve_precision(settings.device_config.precision, self._device)

    def estimate_seconds(self, stage: Stage) -> float:
        if stage.kind in _TEXT_TOKENS_PER_SECOND:
            corpus_size = self._training_corpus_size if stage.kind == "exposure" else self._corpus_size
            token_count = corpus_size.row_count * corpus_size.tokens_per_row
            return _STAGE_OVERHEAD_SECONDS + token_count / _TEXT_TOKENS_PER_SECOND[stage.kind]
        workload, shape = self._estimate_workload(stage), self._get_model_shape(stage.run_name)
        body_parameters = 12 * shape.layer_count * shape.width**2
        head_parameters = shape.width * shape.vocabulary_size
        flops = 2 * (workload.body_tokens * body_parameters + workload.head_tokens * head_parameters)
        flops_per_second = self._flops_per_second * (self._process_count if stage.is_distributed else 1)
        return (
            _STAGE_OVERHEAD_SECONDS + flops / flops_per_second + workload.step_count * _STEP_OVERHEAD_SECONDS
        )

    def _estimate_workload(self, stage: Stage) -> _Workload:
        match stage.kind:
            case "pretrain":
                return self._estimate_pretraining(stage.run_name)
            case "lama":
                return self._estimate_lama(stage.task)
            case "autoprompt":
                return self._estimate_autoprompt(stage.task)
            case _:
                return self._estimate_finetuning(stage.kind, stage.task)

    def _estimate_pretraining(self, run_name: str) -> _Workload:
        settings, recipe = self._settings, self._settings.recipe
        document_count, document_length = self._training_corpus_size
        sequences_per_document = 1 if recipe.cut == "first" else math.ceil(document_length / recipe.length)
        if checkpoints := TrainingDirectory(settings.runs_directory / run_name).list_checkpoints():
            state = TrainingState.read(checkpoints[-1])
            step_count = state.settings["steps"] - state.progress.step
        else:
            steps_per_epoch = document_count * sequences_per_document / recipe.batch_size
            step_count = settings.get_options("pretrain").get("steps", recipe.epochs * steps_per_epoch)
        sequence_length = min(document_length / max(1, sequences_per_document), recipe.length)
        token_count = _TRAINING_COST * step_count * recipe.batch_size * sequence_length
        body_cost, head_cost = self._training.runs[run_name].objective.relative_cost
        return _Workload(body_cost * token_count, head_cost * token_count, step_count)

    def _estimate_lama(self, protocol: str) -> _Workload:
        if self._settings.data == SAMPLE:
            fact_count = _SAMPLE_FACT_COUNT
        else:
            config = LamaConfig(**self._settings.get_options("lama"))
            keys = {key for name in config.relation_names or [] for key in select_relations(name, RELEASE)}
            row_counts = [RELEASE[key]["rows"] for key in keys or RELEASE]
            fact_count = sum(min(row_count, config.limit or row_count) for row_count in row_counts)
        return _Workload(fact_count * _LAMA_PROMPT_TOKENS[protocol], fact_count, step_count=0)

    def _estimate_autoprompt(self, task: Any) -> _Workload:
        search = AutoPromptConfig(task=task, **self._settings.get_options("autoprompt")).search
        # Successive halving discards most candidates after a few batches.
        candidate_count = search.candidates if search.exact else math.sqrt(search.candidates)
        prompt_count = search.iterations * search.batches * search.batch_size * (2 + candidate_count)
        return _Workload(prompt_count * _AUTOPROMPT_TOKENS, prompt_count, search.iterations)

    def _estimate_finetuning(self, probe: str, task: str) -> _Workload:
        settings = self._settings
        config = FinetuneConfig(runs=settings.runs_directory, **settings.get_options(probe))
        recipe = config.resolve_recipe(GLUE_RECIPE if probe == "glue" else SQUAD_RECIPE)
        size = _TRAINING_SET_SIZES[task]
        available_rows = _SAMPLE_ROW_COUNT if settings.data == SAMPLE else size.row_count
        row_count = min(filter(None, [available_rows, config.limit, config.train_limit]))
        step_count = recipe.steps or recipe.epochs * row_count / recipe.batch_size
        return _Workload(_TRAINING_COST * step_count * recipe.batch_size * size.tokens_per_row, 0, step_count)

    def _get_model_shape(self, run_name: str) -> _ModelShape:
        run = self._training.runs.get(run_name)
        if run is None or "size" not in run.overrides:
            return self._base_shape
        dimensions = MODEL_DIMENSIONS[run.overrides["size"]]
        return _ModelShape(dimensions.layers, dimensions.width, self._base_shape.vocabulary_size)

    @property
    def _training_corpus_size(self) -> _DatasetSize:
        document_count, document_length = self._corpus_size
        return _DatasetSize(min(document_count, self._settings.documents or document_count), document_length)

    @cached_property
    def _corpus_size(self) -> _DatasetSize:
        """The corpus's document count and mean length, extrapolated from its first documents."""
        corpus = self._training.corpus
        byte_counts: list[float] = []
        document_count = word_count = character_count = 0
        for text in corpus.read_documents(byte_counts.append):
            if character_count > _SAMPLED_CHARACTERS and any(byte_counts):
                break
            if text.strip():
                document_count += 1
            word_count += text.count(" ") + 1
            character_count += len(text)
        return _DatasetSize(
            row_count=document_count * corpus.size / (math.fsum(byte_counts) or 1),
            tokens_per_row=_TOKENS_PER_WORD * word_count / max(1, document_count),
        )

    @cached_property
    def _base_shape(self) -> _ModelShape:
        """The model's shape before any sweep."""
        settings = self._settings
        if settings.start_from:
            source = ModelSource.find(settings.start_from, settings.runs_directory)
            config = source.load_config(settings.runs_directory)
            return _ModelShape(config.num_hidden_layers, config.hidden_size, config.vocab_size)
        dimensions = MODEL_DIMENSIONS[settings.get_options("pretrain")["size"]]
        return _ModelShape(
            dimensions.layers, dimensions.width, settings.vocab_size or _DEFAULT_VOCABULARY_SIZE
        )

    @cached_property
    def _flops_per_second(self) -> float:
        """One process's speed, from the fastest of several feed-forward matrix products."""
        is_cpu, width = self._device.type == "cpu", self._base_shape.width
        row_count = 1024 if is_cpu else 16384
        dtype = torch.bfloat16 if self._precision == "bf16" else torch.float32
        inputs = torch.ones(row_count, width, dtype=dtype, device=self._device)
        weight = torch.ones(4 * width, width, dtype=dtype, device=self._device)

        def time_product() -> float:
            start_time = time.perf_counter()
            (inputs @ weight.T)[0, 0].item()  # `item` waits for the GPU
            return time.perf_counter() - start_time

        peak_flops_per_second = 2 * row_count * weight.numel() / min(time_product() for _ in range(8))
        speedup = 2 if self._precision == "int16" else 1
        return peak_flops_per_second * (_CPU_UTILIZATION if is_cpu else _GPU_UTILIZATION) * speedup
