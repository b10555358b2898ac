"""`probe fill`: models' top predictions for the masks of a sentence."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from annotated_types import Ge
lazy import pandas as pd
lazy from pandas import DataFrame

from ..core.cli import print_json
from ..core.config import Flag, expand_arguments
from ..core.distributed import init_distributed
from ..core.errors import InputError, ModelError
from ..core.io.strings import is_encodable
from ..core.logs import escape_unprintable, get_logger
from ..core.models.context_length import get_max_tokens
from ..core.models.source import ModelSource, ModelSpec
from ..core.options import JsonOption
from ..core.records import LazyDataFrame
from ..core.terminal import create_table, print_table
from ..core.tokenization.cloze import MASK, ClozeEncoder, Prompt
from ..core.tokenization.prompt_encoders import CausalEncoder, create_prompt_encoder
from ..core.tokenization.words import decode_tokens
from .config import MODELS_FLAG, ProbeConfig
lazy from ..core.backends.predictor import Predictor

logger = get_logger(__name__)


@dataclass(frozen=True)
class FillConfig(ProbeConfig):
    sentences: Annotated[
        str | Sequence[str],
        Flag("Text with [MASK] for each token to predict.", "SENTENCE...", positional=True),
    ]
    models: Annotated[ModelSpec | Sequence[ModelSpec], MODELS_FLAG]
    _: KW_ONLY
    top: Annotated[int, Flag("Predictions for each mask.", "N"), Ge(1)] = 5

    @property
    def unique_sentences(self) -> list[str]:
        return list(dict.fromkeys([self.sentences] if isinstance(self.sentences, str) else self.sentences))

    def validate(self) -> None:
        super().validate()
        for sentence in self.unique_sentences or [""]:
            if MASK not in sentence:
                raise InputError(
                    f"{sentence[:80]!r} has no {MASK}. Write {MASK} for every model's mask token."
                )
            if not is_encodable(sentence):
                raise InputError(f"{sentence[:80]!r} is not UTF-8 text.")


@expand_arguments(FillConfig)
def probe_fill(config: FillConfig) -> LazyDataFrame:
    """Return the `top` tokens of the whole vocabulary for each [MASK], with their probabilities.

    A model is a Hub id, a directory, a run's name or a `(model, tokenizer)` pair. The columns are model,
    sentence, mask, rank, token and probability; masks and ranks count from 1.
    """
    return _predict_all(config)


def run_fill(config: FillConfig, as_json: JsonOption = False) -> None:
    """Show models' top predictions for a mask, side by side.

    Example: probe fill "Photosynthesis releases [MASK]." --model bert-base-cased --model roberta-base
    """
    with init_distributed(config.device) as distributed:
        if not distributed.is_rank_zero:
            return
        predictions = _predict_all(config)
    if not as_json:
        _print_predictions(predictions)
        return
    for model, rows in predictions.groupby("model", sort=False):
        print_json(
            {"probe": "fill", "run": model, "predictions": rows.drop(columns="model").to_dict("records")}
        )


def _predict_all(config: FillConfig) -> DataFrame:
    sources = ModelSource.find_all(config.models, config.runs_directory)
    names = [source.default_name for source in sources]
    rows = [
        (name if names.count(name) == 1 else f"{name} ({number})", *row)
        for number, (name, source) in enumerate(zip(names, sources, strict=True), start=1)
        for row in _predict_masks(source.for_inference(config.device), config)
    ]
    return pd.DataFrame(rows, columns=["model", "sentence", "mask", "rank", "token", "probability"])


def _predict_masks(source: ModelSource, config: FillConfig) -> list[tuple[Any, ...]]:
    """Return one model's rows of (sentence, mask number, rank, token, probability)."""
    device = source.select_device(config.device)
    tokenizer = source.load_tokenizer(config.runs_directory)
    model = source.move_to_device(source.load_model())
    prompts = _build_prompts(config.unique_sentences, model, tokenizer, source.default_name)
    # For a few sentences, building an optimized backend costs more time than it saves.
    predictor = Predictor(
        model, tokenizer, device=device, precision=config.precision, use_reference=config.precision == "auto"
    )
    masks, rows = list(prompts), {}
    for indices, logits in predictor.compute_logits(list(prompts.values())):
        top = logits.softmax(1).topk(min(config.top, logits.shape[1]))
        if not top.values.isfinite().all():
            raise ModelError(f"{source.label} gives NaN or infinite logits. Its weights may have diverged.")
        for index, ids, probabilities in zip(indices, top.indices.tolist(), top.values.tolist(), strict=True):
            predictions = zip(decode_tokens(tokenizer, ids), probabilities, strict=True)
            rows[index] = [(*masks[index], rank, *pair) for rank, pair in enumerate(predictions, start=1)]
    return [row for index in sorted(rows) for row in rows[index]]


def _build_prompts(
    sentences: list[str], model: Any, tokenizer: Any, name: str
) -> dict[tuple[str, int], Prompt]:
    """Return a prompt for each (sentence, mask number) that the model can predict."""
    encoder, max_tokens = create_prompt_encoder(tokenizer, model.config), get_max_tokens(model, tokenizer)
    prompts = {}
    clozes = [tuple(sentence.split(MASK)) for sentence in sentences]
    for sentence, prompt in zip(sentences, encoder.encode(clozes), strict=True):
        if len(prompt.ids) > max_tokens:
            logger.warning(f"{name} sees only {max_tokens} tokens around each mask of {sentence[:40]!r}.")
        positions = [prompt.position]
        if isinstance(encoder, ClozeEncoder):
            positions = [index for index, id_ in enumerate(prompt.ids) if id_ == tokenizer.mask_token_id]
        elif sentence.count(MASK) > 1:
            logger.warning(f"{name} generates from left to right, so it fills the first mask only.")
        if isinstance(encoder, CausalEncoder) and any(map(str.isalnum, sentence.partition(MASK)[2])):
            logger.warning(f"{name} is causal, so it does not see what follows the mask.")
        for number, position in enumerate(positions, start=1):
            prompts[sentence, number] = encoder.truncate_context(
                prompt._replace(position=position), max_tokens
            )
    return prompts


def _print_predictions(predictions: DataFrame) -> None:
    """Print a table for each mask, with the models side by side."""
    for (sentence, mask), mask_rows in predictions.groupby(["sentence", "mask"], sort=False):
        print(escape_unprintable(sentence if sentence.count(MASK) == 1 else f"{sentence}  (mask {mask})"))
        table, models = create_table(""), mask_rows["model"].unique()
        for model in models:
            table.add_column(escape_unprintable(model))
            table.add_column("prob.", justify="right")
        for rank, rank_rows in mask_rows.groupby("rank"):
            cells = {
                row.model: (escape_unprintable(row.token), f"{row.probability:.3f}")
                for row in rank_rows.itertuples()
            }
            table.add_row(str(rank), *(cell for model in models for cell in cells.get(model, ("", ""))))
        print_table(table)
        print()
