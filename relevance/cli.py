"""The command `relevance`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, cast

lazy from pandas import DataFrame

from ..core.cli import block_torch_import, create_app, print_json
from ..core.commands import add_command
from ..core.config import OUTPUT_GROUP, Flag
from ..core.corpus import Corpus
from ..core.distributed import init_distributed
from ..core.io.atomic import check_writable
from ..core.logs import get_logger
from ..core.options import CorpusConfig, JsonOption
from ..core.relevance.table import RelevanceTable, check_replaceable, load_relevance
from ..core.terminal import print_wrapped
from ..core.tokenization.text_tokenizer import TextTokenizer
from .api import build_table, sentence_pmi
from .config import RelevanceBuildConfig, RelevanceShowConfig
lazy from . import display, figures

logger = get_logger(__name__)


def run_build(
    config: RelevanceBuildConfig,
    corpus_config: CorpusConfig,
    out: Annotated[Path, Flag("Where the table is written.", "FILE.parquet", group=OUTPUT_GROUP)],
    as_json: JsonOption = False,
) -> None:
    """Compute each token's relevance, masking rate and loss weight.

    Example: relevance build wiki/ --tokenizer bert-base-cased --out relevance.parquet
    """
    with init_distributed() as distributed:
        corpus = corpus_config.open_corpus(cast(list[str], config.corpus))
        if distributed.is_rank_zero:
            check_replaceable(out)
            check_writable(out)
        with block_torch_import():
            tokenizer = TextTokenizer.load(config.tokenizer, config.runs_directory)
        table = build_table(replace(config, corpus=corpus, tokenizer=tokenizer), distributed)
        if not distributed.is_rank_zero:
            return
        table.save(out)
        if as_json:
            print_json(dict(table.metadata))
        else:
            print_wrapped(display.format_summary(table))
        logger.info(f"Saved {out}")


def run_show(config: RelevanceShowConfig, as_json: JsonOption = False) -> None:
    """Show a table's most and least informative tokens, or a sentence's rates, weights and PMI.

    Example: relevance show relevance.parquet "Marie Curie was born in Warsaw."
    """
    table = load_relevance(config.file)
    if config.sentence is not None:
        _show_sentence(table, config.sentence, config, as_json=as_json)
    elif as_json:
        ranked = table.ranked()
        print_json(
            {
                **table.metadata,
                "most": _to_records(ranked[: config.top]),
                "least": _to_records(ranked[::-1][: config.top]),
                "spread": display.compute_rate_histogram(table),
            }
        )
    else:
        display.print_overview(table, config.top)


def _show_sentence(
    table: RelevanceTable, sentence: str, config: RelevanceShowConfig, *, as_json: bool
) -> None:
    rows = table.explain(sentence)
    if config.image:
        figures.validate_figure(config.image, len(rows))
    matrix = None
    if config.corpus:
        corpus = Corpus(*config.corpus, **table.read_options)
        matrix = sentence_pmi(table, sentence, corpus, memory=config.memory)
    if as_json:
        pmi = None if matrix is None else matrix.to_numpy().tolist()
        print_json({"tokens": _to_records(rows), "pmi": pmi})
    else:
        display.print_sentence(table, rows)
        if matrix is not None:
            display.print_matrix(table, matrix)
    if config.image:
        figures.save_figure(table, sentence, config.image, matrix)
        logger.info(f"Saved {config.image}")


def _to_records(rows: DataFrame) -> list[dict[str, Any]]:
    return rows.reset_index().to_dict("records")


app = create_app("Rate how informative each token of a corpus is.")
add_command(app, "build", run_build)
add_command(app, "show", run_show)
