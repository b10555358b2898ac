"""The schemas of a result's settings, provenance, timing and scores, shared by probes and reports.

A key that results of earlier releases lack is `NotRequired`. Keys that a schema does not list are allowed.
A stored provenance is the union of a `ModelProvenance` and the probe's own provenance.
"""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

from .schema import Count

type ConfidenceIntervals = dict[str, list[float] | None]  # by metric; None without items
type SkipCounts = dict[str, Count]  # by reason
type MeanOver = Literal["facts", "relations"]


# Common to all probes.


class Timing(TypedDict):
    seconds: float
    items: Count
    scoring_seconds: NotRequired[float]  # fine-tuning only
    model_seconds: NotRequired[float]


class ModelSettings(TypedDict):
    precision: str
    model_sha256: NotRequired[str]


class LimitSettings(TypedDict):
    limit: int | None
    sampling: NotRequired[str]  # a limited result without it took the first rows


class EndpointProvenance(TypedDict):
    url: str
    server: str | None  # its `owned_by`
    method: str  # "echo" or "forced tokens"
    tokenizer: str | None  # None for the server's own
    noise: float  # the mean difference between two measurements of a token's log-probability


class ModelProvenance(TypedDict):
    model: str | None
    in_memory: bool
    fingerprint: str
    kind: NotRequired[str | None]
    parameters: NotRequired[Count]
    layers: NotRequired[Count | None]
    revision: NotRequired[str | None]
    base_model: NotRequired[str]  # of an adapter: a directory, or ID@COMMIT
    device: NotRequired[str]
    versions: NotRequired[dict[str, str]]
    endpoint: NotRequired[EndpointProvenance]  # only with `--endpoint`


class BackendProvenance(TypedDict, total=False):
    path: str  # the backend: "tuned" is optimized, "plain" is the reference
    fallback: str | None  # why the optimized backend was not used


class DataProvenance(TypedDict):
    data: str  # "official", "sample" or a path
    data_sha256: NotRequired[str]
    inputs: NotRequired[dict[str, str]]  # by input, a hash of all of its content


class TableProvenance(TypedDict, total=False):
    column: list[str] | None
    encoding: str | None


class ScoreEntry(TypedDict):
    n: Count
    partial: NotRequired[list[str]]
    skipped: NotRequired[SkipCounts]


RankMetrics = TypedDict(
    "RankMetrics",
    {"mrr": float | None, "p@1": float | None, "p@10": float | None, "ci95": ConfidenceIntervals},
)


# `probe lama`, without --variant or --language.


class ConceptNetSettings(TypedDict, total=False):
    conceptnet: str  # a result without it scored each ConceptNet fact twice


class CandidateSettings(TypedDict):
    words: Count | None
    sha256: str


class FactSettings(TypedDict):
    n: Count
    sha256: str


class LamaSettings(ModelSettings, LimitSettings, ConceptNetSettings):
    protocol: str
    data_sha256: str
    relations: list[str]
    templates: dict[str, Any]  # by relation: the text, or a list that also has its triggers
    candidates: CandidateSettings
    facts: FactSettings
    vocab_sha256: NotRequired[str]
    tilt: NotRequired[str]  # the content hash of the relevance table


class LamaProvenance(BackendProvenance, DataProvenance):
    probed_together: list[str]
    vocab: str  # "official", "sample", "full" or a path
    candidate_tokens: Count
    templates: str | None
    changed_templates: list[str]
    relations_asked: str | None
    tilt: str | None
    max_tokens: int


class LamaScoreEntry(ScoreEntry, RankMetrics):
    cut: Count  # truncated prompts
    filtered: RankMetrics
    baseline: RankMetrics
    relations: NotRequired[Count]  # this and `over_facts` are in a dataset's entry only
    over_facts: NotRequired[dict[str, Any]]
    mrr_several_masks_zero: NotRequired[float | None]  # this and `not_one_token`: paper protocol only
    not_one_token: NotRequired[float | None]
    subject_hidden: NotRequired[Count]  # causal models only


# Ranking results: any with "compared" in their provenance, including LAMA's variants and mLAMA.


class RankingSettings(ModelSettings):
    relations: dict[str, str]  # by score key, a hash of its facts and options
    scoring: str
    limit: NotRequired[int | None]
    sampling: NotRequired[str]
    templates: NotRequired[str]  # a hash
    num_fewshot: NotRequired[int]  # this and the next two: only if used; `relations` covers the examples
    fewshot_seed: NotRequired[int]
    chat_template: NotRequired[str]  # a hash
    candidates: NotRequired[CandidateSettings]  # this and the rest: LAMA's variants only
    questions: NotRequired[str]
    conceptnet: NotRequired[str]


def has_context(settings: Mapping[str, Any]) -> bool:
    """Return whether a ranking result's prompts have a context, so that its items have `statement`."""
    return "num_fewshot" in settings or "chat_template" in settings


class RankingProvenance(BackendProvenance, DataProvenance):
    title: str
    command: list[str]  # the arguments of `probe` that reproduce the result, without the models
    measures: dict[str, str]  # the label of each metric column of the items
    compared: list[str]  # the metrics that a report shows; the first is the primary one
    mean_over: MeanOver
    probed_together: NotRequired[list[str]]
    input_columns: NotRequired[list[str]]  # the columns of the items that come from the user's table


class RankingScoreEntry(ScoreEntry):
    """A stored entry also has the mean of each of `provenance["measures"]`, under the metric's name."""

    ci95: NotRequired[ConfidenceIntervals]
    relations: NotRequired[Count]
    over_facts: NotRequired[dict[str, Any]]
    over_relations: NotRequired[dict[str, Any]]
    tied: NotRequired[Count]
    unknown: NotRequired[Count]  # answers with a token that the tokenizer does not know
    fewer_examples: NotRequired[Count]
    ece: NotRequired[float | None]
    brier: NotRequired[float | None]
    agreement_ece: NotRequired[float | None]  # this and the next: only with several templates
    agreement_brier: NotRequired[float | None]
    by_template: NotRequired[list[float]]
    template_sd: NotRequired[float]


# `probe qa`, whose results otherwise have the types of ranking results.


class QaSettings(ModelSettings, LimitSettings):
    protocol: str
    relations: dict[str, str]  # by score key, a hash of its questions
    scoring: str  # "generation", or how a masked model ranks
    num_fewshot: Count
    examples: str | None  # a hash
    chat_template: bool
    max_new_tokens: int | None


class QaProvenance(RankingProvenance):
    protocol_departures: list[str]


# `probe exposure`.


class ExposureSettings(LimitSettings):
    text: str  # a hash of the tokenized text
    unit: Literal["sequence", "document"]
    data_sha256: str
    relations: list[str]
    conceptnet: NotRequired[str]
    model_sha256: NotRequired[str]


class ExposureProvenance(DataProvenance):
    corpus: list[str] | None
    sequences: Count
    tokens: Count


class ExposureScoreEntry(ScoreEntry):
    together: float | None
    together_facts: Count | None
    evidence: float | None
    evidence_facts: Count | None


# `probe autoprompt`.


class AutoPromptSettings(ModelSettings, LimitSettings):
    seed: int
    iterations: Count | list[Count]  # the task "facts" has a count for each relation
    candidates: int
    batch_size: int
    batches: int
    exact: bool
    data_sha256: str
    template: str
    start: list[int] | None
    from_prompt: NotRequired[bool]  # this and the next two: classification only
    label_words: NotRequired[dict[str, list[int]] | None]
    manual: NotRequired[list[Any]]
    lama: NotRequired[dict[str, Any]]  # "facts" only: the conditions of the LAMA evaluation


class AutoPromptProvenance(BackendProvenance, DataProvenance, TableProvenance):
    minutes: float | None
    max_tokens: int
    search: dict[str, Any]  # the search's summary; for "facts", one for each relation
    # Classification only.
    has_usual_template: NotRequired[bool]
    dev: NotRequired[str | None]
    test: NotRequired[str | None]
    label_column: NotRequired[str | None]
    classes: NotRequired[list[str]]
    columns: NotRequired[list[str]]
    training_rows: NotRequired[Count]
    prompt: NotRequired[dict[str, Any]]
    manual_prompt: NotRequired[dict[str, Any] | None]
    # "facts" only.
    lama_data: NotRequired[str]
    templates: NotRequired[list[dict[str, Any]]]


class AutoPromptScoreEntry(ScoreEntry):
    """An entry of the task "facts" also has the keys of a `LamaScoreEntry`."""

    ci95: ConfidenceIntervals
    majority: dict[str, Any]  # the metrics of the majority baseline
    manual: dict[str, Any] | None  # the metrics of the manual prompt
    cut: Count
    also_in_training: Count
    accuracy: NotRequired[float]  # this and `held_out`: classification only
    held_out: NotRequired[dict[str, Any]]


# `probe glue` and `probe squad`.


class FinetuneSettings(ModelSettings):
    eval_only: bool
    length: int
    train_sha256: str | None
    data_sha256: str
    model: NotRequired[str]  # a hash of the model's behavior
    form: NotRequired[str]  # "text" or "zero-shot"; absent for a task head
    transfer: NotRequired[str]
    # Absent with `eval_only`.
    seed: NotRequired[int]
    epochs: NotRequired[float | None]
    steps: NotRequired[int | None]
    batch_size: NotRequired[int]
    learning_rate: NotRequired[float]
    warmup: NotRequired[float]
    weight_decay: NotRequired[float]
    # GLUE only.
    labels: NotRequired[list[int] | None]
    template: NotRequired[str]
    label_words: NotRequired[list[str]]
    # SQuAD only.
    stride: NotRequired[int | None]
    threshold: NotRequired[float | None]
    by_character: NotRequired[bool]


class FinetuneTrainingSummary(TypedDict):
    """A stored summary also has the task's counts of truncated or dropped examples."""

    rows: Count
    epochs: float
    sequences: NotRequired[Count]
    steps: NotRequired[Count]
    losses: NotRequired[list[list[float | None]]]  # [step, loss] pairs
    seconds: NotRequired[float]
    tokens_per_second: NotRequired[float | None]
    examples_per_second: NotRequired[float | None]
    peak_gpu_bytes: NotRequired[int | None]
    hardware: NotRequired[list[str]]


class FinetuneProvenance(BackendProvenance, DataProvenance, TableProvenance):
    max_tokens: int
    departures: dict[str, Any]  # the settings that differ from the paper's recipe
    outputs: NotRequired[list[str]]
    limit: NotRequired[int | None]
    train_limit: NotRequired[int | None]
    pretraining: NotRequired[Literal["with the task", "without the task"] | None]
    training: NotRequired[FinetuneTrainingSummary]  # this and `kept_model`: absent with `eval_only`
    kept_model: NotRequired[str | None]
    transfer: NotRequired[str]
    requested_precision: NotRequired[str]
    predictions: NotRequired[str]  # SQuAD only: the path of the predictions file


class FinetuneScoreEntry(ScoreEntry):
    """A stored entry also has each of the task's metrics, under the metric's name."""

    ci95: ConfidenceIntervals
    cut: NotRequired[Count]
    majority: NotRequired[dict[str, float]]  # this and `constant`: GLUE only
    constant: NotRequired[bool]
    # SQuAD only.
    windows: NotRequired[Count]
    stride: NotRequired[Count]
    has_answer: NotRequired[dict[str, Any]]  # this and the next two: v2 only
    no_answer: NotRequired[dict[str, Any]]
    best_threshold_on_dev: NotRequired[dict[str, float]]
