"""The options that decide how text is corrupted and predicted, and the registry of objectives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from annotated_types import Interval

from ..core.config import Config, Flag
from ..core.errors import InputError, suggest_names

MaskingScheme = Literal["token", "word", "phrase", "ngram", "span"]
Noise = Literal["mask", "delete", "infill", "shuffle", "rotate", "insert"]

# By name, the module in `objectives` and its class. The modules import torch, so they are loaded on use.
OBJECTIVES = {
    "mlm": "mlm.MaskedLM",
    "mlm+nsp": "sentences.NextSentence",
    "mlm+sop": "sentences.SentenceOrder",
    "mlm+sbo": "span_boundary.SpanBoundary",
    "electra": "electra.Electra",
    "t5": "t5.SpanCorruption",
    "bart": "bart.Denoising",
    "xlnet": "xlnet.PermutationLM",
    "causal": "causal.CausalLM",
}
OBJECTIVE_GROUP = "Objective and masking"
UNIFORM_RATE = 0.15

# Span lengths are in words.
_MAX_SPAN = 500
_DEFAULT_SPAN_LENGTH, _DEFAULT_MAX_SPAN = 3.8, 10  # SpanBERT's geometric distribution, with p = 0.2
_DEFAULT_MAX_WORDS = {"ngram": 3, "phrase": 5}  # ALBERT's n-grams have up to 3 words

NoiseOption = Annotated[
    str | Sequence[str] | None,
    Flag(
        f"For bart, any of {', '.join(get_args(Noise))}. Default: infill,shuffle.",
        "A,B",
        group=OBJECTIVE_GROUP,
    ),
]


@dataclass(frozen=True, kw_only=True)
class TokenSelectionConfig(Config):
    """The masking options that do not name an objective. None takes the objective's default."""

    help_group = OBJECTIVE_GROUP

    masking: Annotated[
        MaskingScheme | None, Flag("The unit that is selected. Default: token, or the objective's.")
    ] = None
    mask_rate: Annotated[
        float | None,
        Flag("The fraction of tokens selected, in any arm. Default: 0.15 or the table's; 0.3 for bart.", "X"),
        Interval(gt=0, lt=1),
    ] = None
    span_length: Annotated[
        float | None,
        Flag("The mean number of words in a span. Default: 3.8; 2.5 for t5 and 3 for bart.", "X"),
        Interval(ge=1, le=_MAX_SPAN * 2 // 5),
    ] = None
    max_span: Annotated[
        int | None,
        Flag("The maximum words in a span (10), an n-gram (3; 5 for xlnet) or a mined phrase (5).", "N"),
        Interval(ge=1, le=_MAX_SPAN),
    ] = None
    phrases: Annotated[
        str | Path | Sequence[str] | None,
        Flag("A file with one phrase per line. Default: mined from the corpus.", "FILE", cli_type=str),
    ] = None
    pack: Annotated[bool, Flag("Pack short sequences into full-length inputs, as RoBERTa does.")] = False

    @property
    def has_masking_options(self) -> bool:
        values = (self.masking, self.mask_rate, self.span_length, self.max_span, self.phrases)
        return any(value is not None for value in values)


@dataclass(frozen=True, kw_only=True)
class MaskingConfig(TokenSelectionConfig):
    """The objective and its options. The field names are keys of a run's stored settings.

    In Python, `objective` may also be a subclass of `Objective`, and `phrases` a list of phrases.
    """

    help_group = OBJECTIVE_GROUP

    objective: Annotated[str | type, Flag(f"One of {', '.join(OBJECTIVES)}.", "NAME")] = "mlm"
    noise: NoiseOption = None

    def validate(self) -> None:
        super().validate()
        if isinstance(self.objective, str) and self.objective not in OBJECTIVES:
            hint = suggest_names(self.objective, OBJECTIVES)
            raise InputError(f"--objective is one of {', '.join(OBJECTIVES)}, not {self.objective!r}.{hint}")
        noise_names = self._parse_noise_names()
        if self.noise is not None and not (noise_names and noise_names <= set(get_args(Noise))):
            raise InputError(f"--noise takes any of {', '.join(get_args(Noise))}, not {self.noise!r}.")

    @property
    def noises(self) -> list[str]:
        """The names in `noise`, in canonical order."""
        noise_names = self._parse_noise_names()
        return [name for name in get_args(Noise) if name in noise_names]

    @property
    def objective_name(self) -> str:
        return self.objective if isinstance(self.objective, str) else self.objective.__name__.lower()

    @property
    def masking_name_parts(self) -> list[str]:
        """The parts of a run's default name for the options that differ from the paper's."""
        is_mlm = self.objective == "mlm"
        scheme = self.masking or ("phrase" if self.phrases is not None else None)
        parts = [
            None if is_mlm else self.objective_name.removeprefix("mlm+"),
            None if is_mlm and scheme == "token" else scheme,
            *self.noises,
            f"rate{self.mask_rate:g}" if self.mask_rate else None,
            f"length{self.span_length:g}" if self.span_length else None,
            f"max{self.max_span}" if self.max_span else None,
            "packed" if self.pack else None,
        ]
        return [part for part in parts if part]

    def with_defaults(self, defaults: MaskingConfig) -> MaskingConfig:
        """Return a `MaskingConfig` in which the scheme and all of its options are set.

        Unset options come from `defaults`, and then from the scheme's defaults.

        Raises:
            InputError: If an option does not apply to the scheme.
        """
        scheme = self._resolve_scheme(defaults)
        mines_phrases = scheme == "phrase" and self.phrases is None
        if self.phrases is not None and scheme != "phrase":
            raise InputError("--phrases is for --masking phrase.")
        if self.span_length is not None and scheme != "span":
            raise InputError("--span-length is for --masking span.")
        if self.max_span is not None and scheme not in ("ngram", "span") and not mines_phrases:
            raise InputError("--max-span is for --masking ngram or span, and for phrases that are mined.")
        if mines_phrases and self.max_span == 1:
            raise InputError("A phrase has at least two words, so --max-span must be 2 or more.")

        scheme_defaults = defaults if scheme == defaults.masking else MaskingConfig()
        span_length, max_span = None, self.max_span or scheme_defaults.max_span
        if scheme == "span":
            span_length = float(self.span_length or scheme_defaults.span_length or _DEFAULT_SPAN_LENGTH)
            max_span = max_span or max(_DEFAULT_MAX_SPAN, math.ceil(2.5 * span_length))
            if span_length > (max_span + 1) / 2:  # long spans would be more probable than short ones
                raise InputError(
                    f"Spans of {max_span} words at most cannot have a --span-length of {span_length:g}. "
                    f"Pass {(max_span + 1) / 2:g} or less, or a greater --max-span."
                )
        elif scheme == "ngram" or mines_phrases:
            max_span = max_span or _DEFAULT_MAX_WORDS[scheme]
        return self.select(
            MaskingConfig,
            masking=scheme,
            mask_rate=self.mask_rate or defaults.mask_rate,
            span_length=span_length,
            max_span=max_span,
        )

    def _resolve_scheme(self, defaults: MaskingConfig) -> MaskingScheme:
        if self.masking:
            return self.masking
        if self.phrases is not None:
            return "phrase"
        if self.span_length:
            return "span"
        return defaults.masking or "token"

    def _parse_noise_names(self) -> set[str]:
        values = [self.noise] if isinstance(self.noise, str) else self.noise or []
        return {name.strip().lower() for value in values for name in value.replace("+", ",").split(",")}
