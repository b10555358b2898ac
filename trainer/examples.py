"""The examples of `pretrain preview`: sequences as an objective corrupts them."""

from dataclasses import dataclass
from typing import NamedTuple

from ..core.corpus.sources import to_corpus
from ..core.models.source import ModelSource
from .arguments import PretrainArguments
from .config import MAX_LENGTH
lazy from ..core.relevance.matching import load_matching_table
lazy from .data.batch_builder import open_batch_builder
lazy from .model_init import check_length, copy_model_tokenizer, resolve_tokenizer
lazy from .objectives import TOKEN_LOSS, Batch, Objective, ObjectiveContext, create_objective


class PreviewTarget(NamedTuple):
    """A token to predict. The field names are keys of `pretrain preview --json`.

    Attributes:
        place: Its position in the inputs. None if the targets are decoded from left to right.
    """

    token: str
    weight: float
    place: int | None


@dataclass(frozen=True)
class PreviewExample:
    """One sequence, in the vocabulary's spelling. The field names are keys of `pretrain preview --json`.

    Attributes:
        marked: The positions in `inputs` of targets, mask tokens and sentinels.
        remark: What the objective does with it beyond predicting the targets.
    """

    inputs: list[str]
    targets: list[PreviewTarget]
    marked: list[int]
    remark: str


def build_examples(arguments: PretrainArguments, source: ModelSource | None) -> list[PreviewExample]:
    """Return an example for each row of the first batch of the run that `arguments` describe."""
    assert arguments.corpus is not None
    corpus = to_corpus(arguments.corpus)
    objective, recipe = create_objective(arguments.objective), arguments.resolve_recipe(arguments.size)
    objective.resolve_masking(arguments.arm, arguments)  # rejects invalid options before any work
    tokenizer = resolve_tokenizer(objective, source, arguments.tokenizer, arguments.runs_directory)
    check_length(recipe.length, tokenizer, MAX_LENGTH)
    with open_batch_builder(
        arguments.arm,
        corpus,
        arguments,
        recipe,
        objective,
        tokenizer,
        max_positions=MAX_LENGTH,
        model_tokenizer=copy_model_tokenizer(
            objective, tokenizer, recipe.length, from_scratch=source is None
        ),
        table=None if arguments.relevance is None else load_matching_table(arguments.relevance, tokenizer),
    ) as batch_builder:
        batch = batch_builder.build_batch(0)
    rows = (batch[index : index + 1] for index in range(len(batch.inputs)))
    return [_build_example(objective, batch_builder.context, row) for row in rows]


def _build_example(objective: Objective, context: ObjectiveContext, row: Batch) -> PreviewExample:
    get_tokens = context.tokenizer.convert_ids_to_tokens
    input_ids, target_ids = row.inputs.values.tolist(), row.targets.values.tolist()
    weights = row.weights[TOKEN_LOSS].values.tolist()
    positions = (
        [None] * len(target_ids) if row.target_positions is None else row.target_positions.values.tolist()
    )
    placeholder_ids = {context.tokenizer.mask_token_id, *context.sentinel_ids.tolist()}
    return PreviewExample(
        inputs=get_tokens(input_ids),
        targets=list(map(PreviewTarget, get_tokens(target_ids), weights, positions, strict=True)),
        marked=[index for index, id_ in enumerate(input_ids) if id_ in placeholder_ids or index in positions],
        remark=objective.describe_example(row),
    )
