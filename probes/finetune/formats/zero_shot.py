"""GLUE without training, as in the GPT-2 paper: each class's label word is scored in a template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from ....core.errors import InputError
from ....core.models.precision import Precision
from ....core.models.source import ModelSource
from ....core.scoring import make_scorer
from ....core.terminal import ProgressCallback
from ....core.tokenization.cloze import Cloze
from ....core.tokenization.prompt_encoders import create_prompt_encoder
from ....core.tokenization.words import encode_word, strip_word_marker
from ...label_words import parse_label_words
from ..splits import TaskSplits
from ..tasks.glue import GluePredictions, GlueTask
from ..tasks.glue_data import GlueExample
from ..tasks.glue_specs import MAX_SIMILARITY, GlueTaskSpec
from .base import TaskFormat, TaskPredictor, TokenizationConfig, load_language_model
from .templates import fill_template


class ZeroShotPrompt(NamedTuple):
    template: str  # [Y] comes last, so that a causal model sees all of the texts
    label_words: tuple[str, ...]  # in the order of the task's classes


_PARAPHRASE_PROMPT = ZeroShotPrompt(
    "Sentence 1: [X1] Sentence 2: [X2] Question: Do they mean the same? Answer: [Y].", ("no", "yes")
)
_ENTAILMENT_TEMPLATE = "[X1] Question: [X2] True or False? Answer: [Y]."
DEFAULT_PROMPTS = {
    "cola": ZeroShotPrompt("[X] This sentence is grammatically [Y].", ("incorrect", "correct")),
    "sst2": ZeroShotPrompt("[X] It was [Y].", ("terrible", "great")),
    "mrpc": _PARAPHRASE_PROMPT,
    "stsb": _PARAPHRASE_PROMPT,
    "qqp": _PARAPHRASE_PROMPT,
    "mnli": ZeroShotPrompt(
        "[X1] Question: [X2] True, False or Neither? Answer: [Y].", ("True", "Neither", "False")
    ),
    "qnli": ZeroShotPrompt(
        "Question: [X1] Text: [X2] Does the text answer the question? Answer: [Y].", ("yes", "no")
    ),
    "rte": ZeroShotPrompt(_ENTAILMENT_TEMPLATE, ("True", "False")),
    "wnli": ZeroShotPrompt(_ENTAILMENT_TEMPLATE, ("False", "True")),
}
_SIMILARITY_CLASSES = ("different", "alike")  # STS-B's names in `--label-words`
_CHUNK_SIZE = 256  # examples between progress updates


@dataclass(frozen=True)
class ClozeExamples:
    clozes: list[Cloze]
    is_truncated: np.ndarray

    @property
    def work_size(self) -> int:
        return len(self.clozes)


class ZeroShotFormat(TaskFormat[GlueTask, ClozeExamples]):
    name = "zero-shot"

    def __init__(self, task: GlueTask) -> None:
        super().__init__(task)
        default_prompt = DEFAULT_PROMPTS[task.name]
        self._template = task.config.template or default_prompt.template
        slots = ["[X]"] if len(task.spec.text_columns) == 1 else ["[X1]", "[X2]"]
        if sorted(re.findall(r"\[(?:X[12]?|Y)\]", self._template)) != [*slots, "[Y]"]:
            raise InputError(f"--template for {task.name} needs {', '.join(slots)} and [Y], once each.")
        spec = replace(task.spec, classes=task.spec.classes or _SIMILARITY_CLASSES)
        self._raw_label_words = _order_label_words(
            task.config.label_words or default_prompt.label_words, spec
        )
        if len(self._raw_label_words) != len(spec.classes) or not all(self._raw_label_words):
            classes = ", ".join(spec.classes)
            raise InputError(f"--label-words takes one each for {classes}: as CLASS=WORD, or in that order.")

    def _get_label_words(self, tokenizer: Any) -> list[str]:
        return [strip_word_marker(tokenizer, word) for word in self._raw_label_words]

    def _encode_label_words(self, tokenizer: Any) -> list[tuple[int, ...]]:
        return [tuple(encode_word(tokenizer, word)) for word in self._get_label_words(tokenizer)]

    def load_trained_model(self, source: ModelSource) -> Any:
        return load_language_model(source)

    def validate(self, model_config: Any, tokenization: TokenizationConfig) -> None:
        tokenizer = tokenization.tokenizer
        create_prompt_encoder(tokenizer, model_config)  # raises `ModelError` if the model cannot fill [Y]
        word_ids = self._encode_label_words(tokenizer)
        if len(set(word_ids)) < len(word_ids) or any(tokenizer.unk_token_id in ids for ids in word_ids):
            raise InputError(
                f"The tokenizer cannot encode or distinguish the label words "
                f"{', '.join(self._raw_label_words)}. Give others with --label-words."
            )

    def get_settings(self, splits: TaskSplits[Any], tokenization: TokenizationConfig) -> dict[str, Any]:
        label_words = self._get_label_words(tokenization.tokenizer)
        return {"labels": None, "template": self._template, "label_words": label_words}

    def create_predictor(
        self, model: Any, tokenizer: Any, device: torch.device, precision: Precision
    ) -> TaskPredictor[ClozeExamples]:
        return _LabelWordPredictor(model, tokenizer, device, precision, self._get_label_words(tokenizer))

    def encode_examples(
        self, examples: Sequence[GlueExample], tokenization: TokenizationConfig
    ) -> ClozeExamples:
        tokenizer = tokenization.tokenizer
        max_length = tokenization.max_length - max(map(len, self._encode_label_words(tokenizer)))
        rows = [example.texts for example in examples]
        return ClozeExamples(*fill_template(self._template, rows, tokenizer, max_length))

    def decode_outputs(
        self, outputs: np.ndarray, features: ClozeExamples, examples: Sequence[GlueExample], tokenizer: Any
    ) -> GluePredictions:
        if self.task.spec.classes:
            return GluePredictions(outputs, features.is_truncated)
        # The similarity is the second word's probability among the two, on the task's scale.
        probabilities = np.exp(outputs[:, 1:] - np.logaddexp(outputs[:, :1], outputs[:, 1:]))
        return GluePredictions(MAX_SIMILARITY * probabilities, features.is_truncated)


def _order_label_words(
    option: str | Sequence[str] | Mapping[str, str | Sequence[str]], spec: GlueTaskSpec
) -> list[str]:
    """Return the words of `--label-words` in class order, or [] if it names the classes incorrectly."""
    if isinstance(option, str):
        option = [option]
    if not isinstance(option, Mapping):
        if not any("=" in argument.strip("= ") for argument in option):
            words = option[0].split(",") if len(option) == 1 else option
            return [word.strip() for word in words]
        option = parse_label_words(option) or {}
    word_lists = [[words] if isinstance(words, str) else words for words in option.values()]
    indices = spec.match_classes(list(option))
    if not indices or any(len(words) != 1 for words in word_lists):
        return []
    return [word_lists[index][0].strip() for index in indices]


class _LabelWordPredictor(TaskPredictor[ClozeExamples]):
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        device: torch.device,
        precision: Precision,
        label_words: Sequence[str],
    ) -> None:
        self._scorer = make_scorer(model, tokenizer, scoring="masks", device=device, precision=precision)
        self._label_words = label_words
        self.path = self._scorer.predictor.path
        self.precision = cast(Precision, self._scorer.predictor.precision)  # quantized models are rejected
        self.fallback_reason = self._scorer.predictor.fallback_reason

    def predict(self, features: ClozeExamples, on_progress: ProgressCallback) -> np.ndarray:
        """Return the log-likelihoods [examples, label words]."""
        chunks = []
        for start in range(0, len(features.clozes), _CHUNK_SIZE):
            clozes = features.clozes[start : start + _CHUNK_SIZE]
            chunks.append(self._scorer.scores(clozes, self._label_words))
            on_progress(len(clozes))
        scores = np.concatenate(chunks)
        if np.isnan(scores).any():
            raise InputError("A prompt exceeds the model's maximum length. Lower --length.")
        return scores
