"""GLUE and SQuAD as text-to-text tasks, with the prefixes and targets of Raffel et al. 2020."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig

from ....core.backends.memory import BatchLimit, require_weight_memory
from ....core.backends.predictor import Predictor
from ....core.backends.reference import cast_to_fp32, use_training_mode
from ....core.backends.seq2seq import Seq2SeqBackend
from ....core.data.encoding import ModelInputs, SpecialTokenTemplate, TokenizedTexts
from ....core.data.ragged import RaggedArray
from ....core.errors import InputError
from ....core.models.loading import silence_transformers
from ....core.models.precision import Precision
from ....core.models.source import ModelSource
from ....core.nn.packing import to_device
from ....core.system import ceil_div
from ....core.terminal import ProgressCallback
from ....core.tokenization.cloze import Prompt
from ....core.tokenization.encoding import get_special_token_ids
from ..splits import TaskSplits
from ..tasks.base import FinetuneTask
from ..tasks.glue import GluePredictions, GlueTask
from ..tasks.glue_data import GlueExample
from ..tasks.glue_specs import MAX_SIMILARITY
from ..tasks.squad import GeneratedAnswers, SquadTask
from ..tasks.squad_data import SquadExample
from .base import (
    EncodedExamples,
    TaskPredictor,
    TokenizationConfig,
    TrainableFormat,
    TrainingFeatures,
    load_language_model,
)
from .templates import fill_template

_TEMPLATES = {
    **{name: f"{name} sentence: [X]" for name in ("cola", "sst2")},
    **{name: f"{name} sentence1: [X1] sentence2: [X2]" for name in ("mrpc", "stsb", "rte", "wnli")},
    "qqp": "qqp question1: [X1] question2: [X2]",
    "mnli": "mnli hypothesis: [X2] premise: [X1]",
    "qnli": "qnli question: [X1] sentence: [X2]",
    **dict.fromkeys(["v1", "v2"], "question: [X1] context: [X2]"),
}
_BINS_PER_UNIT = 5  # STS-B's labels are rounded to multiples of 0.2
_SIMILARITY_BINS = np.arange(MAX_SIMILARITY * _BINS_PER_UNIT + 1) / _BINS_PER_UNIT
_NO_ANSWER = "unanswerable"
_PADDING = -1
_MAX_TARGET_TOKENS = 48
_GENERATION_BATCH_TOKENS = 8192
_RANKING_CHUNK_SIZE = 64  # examples


class TextToTextFormat[Task: FinetuneTask[Any, Any]](TrainableFormat[Task, EncodedExamples, Seq2SeqBackend]):
    name = "text"
    model_head = "ForSeq2SeqLM"

    @abstractmethod
    def _get_input_texts(self, example: Any) -> Sequence[str]:
        """Return the texts for the slots of the task's template."""

    @abstractmethod
    def _get_target_text(self, example: Any) -> str: ...

    def build_model(self, source: ModelSource, tokenizer: Any, seed: int) -> Any:
        return copy.deepcopy(load_language_model(source)).to("cpu", torch.float32)

    def load_trained_model(self, source: ModelSource) -> Any:
        return load_language_model(source)

    def encode_examples(self, examples: Sequence[Any], tokenization: TokenizationConfig) -> EncodedExamples:
        tokenizer, max_length = tokenization.tokenizer, tokenization.max_length
        rows = [self._get_input_texts(example) for example in examples]
        clozes, is_truncated = fill_template(_TEMPLATES[self.task.name], rows, tokenizer, max_length)
        texts = TokenizedTexts.encode([text for (text,) in clozes], tokenizer)
        template = SpecialTokenTemplate(tokenizer, 1)
        lengths = texts.counts.clip(max=max_length - template.special_token_count)
        return EncodedExamples(template.join([texts], [texts.starts], [lengths]), is_truncated)

    def build_training_features(self, tokenization: TokenizationConfig) -> TrainingFeatures:
        examples = self.task.splits.train
        encoded = self.encode_examples(examples, tokenization)
        target_ids = _encode_targets(list(map(self._get_target_text, examples)), tokenization.tokenizer)
        targets = _pad_rows(target_ids, np.int32)
        return TrainingFeatures(encoded.inputs, targets, {"cut": int(encoded.is_truncated.sum())})

    def create_backend(self, model: Any, tokenizer: Any, precision: Precision) -> Seq2SeqBackend:
        return Seq2SeqBackend(model, precision)

    def compute_loss(
        self,
        backend: Seq2SeqBackend,
        features: TrainingFeatures,
        indices: np.ndarray,
        batch_indices: np.ndarray,
    ) -> Tensor:
        """Return the micro-batch's summed token loss, divided by the batch's number of target tokens."""
        padded_targets = features.targets[indices].astype(np.int64)
        is_token = padded_targets != _PADDING
        targets = RaggedArray(padded_targets[is_token], is_token.sum(1))
        decoder_input_ids = targets.shift_right(backend.start_id)
        states = backend(_select_rows(features.inputs, indices), decoder_input_ids, training=True)
        # The backend may append padding rows to `states`; they get a weight of 0.
        token_count = len(targets.values)
        labels = F.pad(to_device(targets.values, backend.device), (0, len(states) - token_count))
        has_label = torch.arange(len(states), device=backend.device) < token_count
        batch_token_count = int((features.targets[batch_indices] != _PADDING).sum())
        return backend.output_head.compute_cross_entropy(states, labels, has_label / batch_token_count)


class GlueTextFormat(TextToTextFormat[GlueTask]):
    """Ranks the label texts by likelihood, so that no prediction is outside the label set."""

    def __init__(self, task: GlueTask) -> None:
        super().__init__(task)
        self._label_texts = task.spec.classes or [f"{similarity:.1f}" for similarity in _SIMILARITY_BINS]

    def _get_input_texts(self, example: GlueExample) -> Sequence[str]:
        return example.texts

    def _get_target_text(self, example: GlueExample) -> str:
        index = example.label if self.task.spec.classes else example.label * _BINS_PER_UNIT
        return self._label_texts[round(index)]

    def validate(self, model_config: Any, tokenization: TokenizationConfig) -> None:
        if self.task.config.labels is not None:
            raise InputError("In the text-to-text format, the labels are the class names. Omit --labels.")

    def create_predictor(
        self, model: Any, tokenizer: Any, device: torch.device, precision: Precision
    ) -> TaskPredictor[EncodedExamples]:
        return _LabelRanker(model, tokenizer, device, self._label_texts)

    def decode_outputs(
        self, outputs: np.ndarray, features: EncodedExamples, examples: Sequence[GlueExample], tokenizer: Any
    ) -> GluePredictions:
        logits = outputs if self.task.spec.classes else _SIMILARITY_BINS[outputs.argmax(1), None]
        return GluePredictions(logits, features.is_truncated)


class SquadTextFormat(TextToTextFormat[SquadTask]):
    """Generates the answer from one input, which has the question and the truncated context."""

    def _get_input_texts(self, example: SquadExample) -> Sequence[str]:
        return example.question, example.context

    def _get_target_text(self, example: SquadExample) -> str:
        return example.answers[0] if example.answers else _NO_ANSWER

    def validate(self, model_config: Any, tokenization: TokenizationConfig) -> None:
        if self.task.config.stride is not None or self.task.config.threshold is not None:
            raise InputError("The text-to-text format has no windows. Omit --stride and --threshold.")

    def get_settings(self, splits: TaskSplits[Any], tokenization: TokenizationConfig) -> dict[str, Any]:
        return super().get_settings(splits, tokenization) | {"threshold": None}

    def create_predictor(
        self, model: Any, tokenizer: Any, device: torch.device, precision: Precision
    ) -> TaskPredictor[EncodedExamples]:
        return _GreedyGenerator(model, tokenizer, device)

    def decode_outputs(
        self, outputs: np.ndarray, features: EncodedExamples, examples: Sequence[SquadExample], tokenizer: Any
    ) -> GeneratedAnswers:
        answers = []
        for ids, example in zip(outputs, examples, strict=True):
            text = tokenizer.decode(ids[ids != _PADDING].tolist(), skip_special_tokens=True).strip()
            is_no_answer = self.task.name == "v2" and text == _NO_ANSWER
            answers.append("" if is_no_answer else restore_spacing(text, example.context))
        return GeneratedAnswers(answers, features.is_truncated)


def restore_spacing(text: str, context: str) -> str:
    """Return the span of `context` that differs from `text` only in spacing and case, or else `text`.

    WordPiece decodes "1,000" as "1, 000".
    """
    compact_text, compact_context = "".join(text.split()), "".join(context.split())
    lowercasing_shifts_offsets = len(compact_context.lower()) != len(compact_context)
    if lowercasing_shifts_offsets or text.lower() in context.lower():
        return text
    start = compact_context.lower().find(compact_text.lower())
    if start < 0:
        return text
    offsets = [offset for offset, character in enumerate(context) if not character.isspace()]
    last = min(start + len(compact_text), len(offsets)) - 1
    return context[offsets[start] : offsets[last] + 1]


def _get_end_id(tokenizer: Any) -> int:
    _, suffix_ids = get_special_token_ids(tokenizer)
    return suffix_ids[-1]


def _encode_targets(texts: Sequence[str], tokenizer: Any) -> RaggedArray:
    """Return each text's ids and the end token, truncated to `_MAX_TARGET_TOKENS`."""
    tokenized = TokenizedTexts.encode(texts, tokenizer)
    layout = RaggedArray(np.zeros(0), tokenized.counts.clip(max=_MAX_TARGET_TOKENS - 1))
    ids = tokenized.ids[tokenized.starts[layout.row_indices] + layout.positions]
    return layout.with_values(ids).append(_get_end_id(tokenizer))


def _select_rows(inputs: ModelInputs, indices: np.ndarray) -> RaggedArray:
    ids, lengths, _ = inputs.pack(indices)
    return RaggedArray(ids, lengths)


def _pad_rows(rows: RaggedArray, dtype: type) -> np.ndarray:
    padded: np.ndarray = np.full((len(rows), rows.lengths.max()), _PADDING, dtype)
    padded[rows.row_indices, rows.positions] = rows.values
    return padded


class _LabelRanker(TaskPredictor[EncodedExamples]):
    def __init__(self, model: Any, tokenizer: Any, device: torch.device, label_texts: Sequence[str]) -> None:
        self._predictor = Predictor(model, tokenizer, device=device)
        self._label_ids = _encode_targets(label_texts, tokenizer)
        start_id = model.config.decoder_start_token_id
        # The decoder's input before each token of each label.
        self._decoder_prefixes = [
            (start_id, *ids[:length].tolist())
            for ids in self._label_ids.split()
            for length in range(len(ids))
        ]

    def predict(self, features: EncodedExamples, on_progress: ProgressCallback) -> np.ndarray:
        """Return the log-likelihoods [examples, labels]."""
        inputs = features.inputs
        order = np.argsort(inputs.lengths, kind="stable")
        log_likelihoods = np.empty((len(inputs), len(self._label_ids)), np.float32)
        for indices in np.array_split(order, ceil_div(len(order), _RANKING_CHUNK_SIZE)):
            sources = [tuple(ids.tolist()) for ids in _select_rows(inputs, indices).split()]
            prompts = [Prompt(source, 0, prefix) for source in sources for prefix in self._decoder_prefixes]
            target_ids = self._label_ids.values.tolist() * len(indices)
            token_scores = self._predictor.compute_log_probabilities(prompts, target_ids)
            log_likelihoods[indices] = np.add.reduceat(
                token_scores.view(len(indices), -1).numpy(), self._label_ids.offsets[:-1], axis=1
            )
            on_progress(int(inputs.lengths[indices].sum()))
        return log_likelihoods


class _GreedyGenerator(TaskPredictor[EncodedExamples]):
    """Decodes greedily, whatever the checkpoint's generation config is."""

    def __init__(self, model: Any, tokenizer: Any, device: torch.device) -> None:
        with require_weight_memory(device):
            self._model = cast_to_fp32(model, device)
        self._device = device
        self._end_id = _get_end_id(tokenizer)
        self._batch_limit = BatchLimit(_GENERATION_BATCH_TOKENS, device)

    @torch.no_grad()
    def predict(self, features: EncodedExamples, on_progress: ProgressCallback) -> np.ndarray:
        """Return the ids [examples, `_MAX_TARGET_TOKENS`], with `_PADDING` from the end token on."""
        inputs = features.inputs
        order = np.argsort(-inputs.lengths, kind="stable")
        output_ids = np.full((len(inputs), _MAX_TARGET_TOKENS), _PADDING)

        def generate_batch(span: slice) -> None:
            source = _select_rows(inputs, order[span])
            ids = self._generate_ids(source)
            has_ended = (ids == self._end_id).cumsum(1) > 0
            output_ids[order[span], : ids.shape[1]] = np.where(has_ended, _PADDING, ids)
            on_progress(len(source.values))

        with use_training_mode(self._model, training=False), silence_transformers():
            self._batch_limit.run_batches(inputs.lengths[order].tolist(), generate_batch)
        return output_ids

    def _generate_ids(self, source: RaggedArray) -> np.ndarray:
        input_ids = to_device(_pad_rows(source, np.int64), self._device)
        model = copy.copy(self._model)  # the caller's model keeps its generation config
        model.generation_config = GenerationConfig(
            max_new_tokens=_MAX_TARGET_TOKENS,
            do_sample=False,
            decoder_start_token_id=model.config.decoder_start_token_id,
            eos_token_id=self._end_id,
            pad_token_id=self._end_id,
        )
        attention_mask = (input_ids != _PADDING).long()
        sequences = model.generate(input_ids=input_ids.clamp(min=0), attention_mask=attention_mask)
        return sequences[:, 1:].cpu().numpy()
