"""The options of `probe autoprompt` and `probe apply`, and each task's defaults from the paper."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval

from ...core.config import Flag, get_option_specs
from ...core.errors import InputError
from ...core.io.tables import TableConfig, TableSource
from ...core.tokenization.trigger_templates import TRIGGER, TriggerTemplate
from ..config import Model, ProbeConfig, Tokenizer
from ..facts.templates import SUBJECT
from ..label_words import LABEL_WORDS_METAVAR, parse_label_words
from .labels import LabelWords
from .prompts import PromptSpec

TaskName = Literal["sst2", "nli2", "nli3", "facts", "custom"]

MAX_CANDIDATES = 10_000
MAX_PROMPTS_PER_ITERATION = 5_000_000

_PROMPT_GROUP = "Prompt"
_SEARCH_GROUP = "Search"


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """The hyperparameters of a search. The field names are hashed into result keys."""

    iterations: int
    candidates: int
    batch_size: int
    batches: int = 10  # for the gradient, and the same number again for the candidates
    exact: bool = False


@dataclass(frozen=True, kw_only=True)
class TaskDefaults:
    template: str | None
    search: SearchSettings
    manual_template: str | None = None
    manual_words: LabelWords = field(default_factory=dict)


_NLI_DEFAULTS = TaskDefaults(
    template="{premise} [P] [T] [T] [T] [T] {hypothesis}",
    search=SearchSettings(iterations=100, candidates=10, batch_size=32),
    manual_template="{premise}? [P], {hypothesis}",
)
_SENTIMENT_SEARCH = SearchSettings(iterations=180, candidates=100, batch_size=24)
TASK_DEFAULTS: dict[TaskName, TaskDefaults] = {
    "sst2": TaskDefaults(
        template="{sentence} [T] [T] [T] [P] .",
        search=_SENTIMENT_SEARCH,
        manual_template="{sentence} this movie was [P] .",
        manual_words={"negative": "terrible", "positive": "fantastic"},
    ),
    "nli2": replace(_NLI_DEFAULTS, manual_words={"contradiction": "No", "entailment": "Yes"}),
    "nli3": replace(
        _NLI_DEFAULTS, manual_words={"contradiction": "No", "entailment": "Yes", "neutral": "Maybe"}
    ),
    "facts": TaskDefaults(
        template="[X] [T] [T] [T] [T] [T] [P] .",
        search=SearchSettings(iterations=1000, candidates=10, batch_size=56, batches=1),
    ),
    "custom": TaskDefaults(template=None, search=_SENTIMENT_SEARCH),
}
# The options that apply to some tasks only.
_TASKS_BY_OPTION = {
    **dict.fromkeys(["dev", "test", "label_column", "columns", "encoding"], ("custom",)),
    **dict.fromkeys(["relations", "lama_data"], ("facts",)),
    **dict.fromkeys(
        ["label_words", "prompt", "manual_template", "manual_words"], ("sst2", "nli2", "nli3", "custom")
    ),
}


def _create_label_words_flag(help_text: str) -> Flag:
    return Flag(
        help_text, LABEL_WORDS_METAVAR, group=_PROMPT_GROUP, cli_type=list[str], parse=parse_label_words
    )


@dataclass(frozen=True)
class AutoPromptConfig(ProbeConfig, TableConfig):
    """The options of `probe autoprompt`. An option that is None takes the task's default."""

    help_group = "Data"

    task: Annotated[
        TaskName, Flag("SST-2, SICK with two or three classes, T-REx, or a custom task.", positional=True)
    ]
    _: KW_ONLY
    data: Annotated[
        str | Path | None,
        Flag("The benchmark's directory; for custom, a file. Default: downloaded.", "PATH|sample"),
    ] = None
    dev: Annotated[
        str | Path | None, Flag("custom: the validation rows. Default: split from --data.", "FILE")
    ] = None
    test: Annotated[str | Path | None, Flag("custom: the test rows. Default: split from --data.", "FILE")] = (
        None
    )
    label_column: Annotated[str | None, Flag("custom: the labels' column. Default: label.", "NAME")] = None
    relations: Annotated[
        str | Sequence[str] | None, Flag("facts: relations such as P27,P136. Default: all.", "NAMES")
    ] = None
    lama_data: Annotated[
        str | Path | None, Flag("facts: LAMA's data directory. Default: downloaded.", "PATH")
    ] = None
    limit: Annotated[int | None, Flag("A seeded sample of N test rows.", "N"), Ge(1)] = None

    template: Annotated[
        str | None, Flag('A template such as "{text} [T] [T] [T] [P] .".', "TEXT", group=_PROMPT_GROUP)
    ] = None
    label_words: Annotated[
        LabelWords | None, _create_label_words_flag("Repeat for each class. Default: selected automatically.")
    ] = None
    triggers: Annotated[
        str | None,
        Flag("The initial triggers, one token for each [T]. Default: masks.", "WORDS", group=_PROMPT_GROUP),
    ] = None
    prompt: Annotated[
        PromptSpec | None,
        Flag("Score a saved prompt; with --iterations, search from it.", "FILE", group=_PROMPT_GROUP),
    ] = None
    manual_template: Annotated[
        str | None, Flag("The template of the manual baseline.", "TEXT", group=_PROMPT_GROUP)
    ] = None
    manual_words: Annotated[
        LabelWords | None, _create_label_words_flag("The label words of the manual baseline.")
    ] = None

    iterations: Annotated[
        int | None,
        Flag("Search iterations. Default: 180; nli 100; facts 1,000.", "N", group=_SEARCH_GROUP),
        Ge(0),
    ] = None
    candidates: Annotated[
        int | None,
        Flag("Candidate tokens per iteration. Default: 100; nli and facts 10.", "N", group=_SEARCH_GROUP),
        Interval(ge=1, le=MAX_CANDIDATES),
    ] = None
    batch_size: Annotated[
        int | None,
        Flag("Examples per batch. Default: 24; nli 32; facts 56.", "N", group=_SEARCH_GROUP),
        Ge(1),
    ] = None
    batches: Annotated[
        int | None,
        Flag(
            "Batches for the gradient, and for scoring candidates. Default: 10; facts 1.",
            "N",
            group=_SEARCH_GROUP,
        ),
        Ge(1),
    ] = None
    exact: Annotated[
        bool, Flag("Score every candidate on every batch, as the original does.", group=_SEARCH_GROUP)
    ] = False
    minutes: Annotated[
        float | None, Flag("The time limit for each model and seed.", "X", group=_SEARCH_GROUP), Gt(0)
    ] = None

    @property
    def defaults(self) -> TaskDefaults:
        return TASK_DEFAULTS[self.task]

    @property
    def search(self) -> SearchSettings:
        """The search options with their defaults resolved. With `prompt`, `iterations` defaults to 0."""
        defaults = self.defaults.search
        if self.prompt is not None:
            defaults = replace(defaults, iterations=0)
        values = {setting.name: getattr(self, setting.name) for setting in fields(SearchSettings)}
        return replace(defaults, **{name: value for name, value in values.items() if value is not None})

    @property
    def pattern(self) -> TriggerTemplate:
        """The parsed `template`, or the task's. For `facts`, [X] becomes the subject's column."""
        text = (self.defaults.template if self.template is None else self.template) or ""
        if self.task == "facts":
            if "[X]" not in text or "{" in text or "[Y]" in text:
                raise InputError(
                    f"The template {text[:200]!r} needs [X] for the subject, and no braces or [Y]."
                )
            text = text.replace("[X]", f"{{{SUBJECT}}}")
        pattern = TriggerTemplate(text)
        if not pattern.trigger_count:
            raise InputError(f"The template {text[:200]!r} has no trigger. Add at least one {TRIGGER}.")
        return pattern

    @property
    def time_limit_seconds(self) -> float:
        return math.inf if self.minutes is None else 60 * self.minutes

    def validate(self) -> None:
        super().validate()
        search = self.search
        prompt_count = search.candidates * search.batch_size * search.batches
        if prompt_count > MAX_PROMPTS_PER_ITERATION:
            raise InputError(
                f"--candidates x --batch-size x --batches must be at most {MAX_PROMPTS_PER_ITERATION:,}, "
                f"not {prompt_count:,}."
            )
        if self.prompt is not None and (self.template is not None or self.triggers is not None):
            raise InputError("--prompt has a template and triggers. Omit --template and --triggers.")
        if self.task == "custom" and self.data is None:
            raise InputError("custom needs --data FILE.")
        if self.task == "custom" and self.template is None and self.prompt is None:
            raise InputError('custom needs a --template, such as "{text} [T] [T] [T] [P] .".')
        for spec in get_option_specs(AutoPromptConfig):
            tasks = _TASKS_BY_OPTION.get(spec.name)
            if tasks and self.task not in tasks and getattr(self, spec.name) is not None:
                raise InputError(f"{spec.label} is for {', '.join(tasks)}, not {self.task}.")


@dataclass(frozen=True)
class ApplyPromptConfig(ProbeConfig, TableConfig):
    """The options of `probe apply`. It saves nothing: `runs` is only where a model is looked up."""

    prompt: Annotated[PromptSpec, Flag("A prompt that probe autoprompt saved.", "PROMPT", positional=True)]
    texts: Annotated[TableSource, Flag("A table with the template's columns.", "FILE", positional=True)]
    model: Annotated[Model, Flag("A Hub id, a directory or a run's name.", "MODEL")]
    tokenizer: Tokenizer | None = None
