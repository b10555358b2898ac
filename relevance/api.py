"""Builds a relevance table, and a sentence's PMI matrix, from a corpus."""

from dataclasses import asdict
from typing import cast

lazy import pandas as pd
lazy from pandas import DataFrame

from ..core.config import expand_arguments
from ..core.corpus.sources import Corpus, to_corpus, with_text_version
from ..core.corpus.versions import read_text_version
from ..core.distributed import DistributedContext
from ..core.errors import InputError
from ..core.io.hashing import hash_json
from ..core.logs import get_logger
from ..core.relevance.settings import RelevanceSettings
from ..core.relevance.table import CorpusMetadata, RelevanceTable
from ..core.system import count_usable_cores, get_memory_budget, parse_size
from ..core.tokenization.text_tokenizer import TextTokenizer
from .config import CorpusInput, RelevanceBuildConfig
lazy from ..core.corpus.cache import TokenizedCorpus, tokenize_corpus
lazy from .counting import CooccurrenceCounter
lazy from .languages import merge_language_tables
lazy from .pmi import compute_pmi_matrix, compute_token_relevance
lazy from .rates import assign_rates, find_whole_words

logger = get_logger(__name__)

MAX_MATRIX_TOKENS = 128
_UNKNOWN_WARNING_FRACTION = 0.01


@expand_arguments(RelevanceBuildConfig)
def build_relevance(config: RelevanceBuildConfig) -> RelevanceTable:
    """Return the relevance table of `corpus`: a `Corpus`, one path, or any iterable of documents.

    `tokenizer` may also be a loaded tokenizer.
    """
    return build_table(config, DistributedContext())


def sentence_pmi(
    table: RelevanceTable,
    sentence: str,
    corpus: CorpusInput,
    *,
    memory: str | int | None = None,
    progress: bool = True,
) -> DataFrame:
    """Return the PMI in `corpus` of each pair of the tokens of `sentence`, labeled by token on both axes.

    A table stores no pairs, so pass the corpus that it was built from.
    """
    rows = table.explain(sentence)
    memory_bytes = None if memory is None else parse_size(memory)
    if len(rows) > MAX_MATRIX_TOKENS:
        raise InputError(
            f"The sentence has {len(rows):,} tokens; a matrix takes {MAX_MATRIX_TOKENS} at most."
        )
    documents = with_text_version(to_corpus(corpus, **table.read_options), read_text_version(table.corpus))
    with tokenize_corpus(documents, table.tokenizer, progress=progress) as tokenized:
        counter = _create_counter(
            tokenized, table.tokenizer, table.settings, memory=memory_bytes, threads=None, progress=progress
        )
        if (
            tokenized.summary.documents != table.corpus["documents"]
            or (counter.counts != table.tokens["count"].to_numpy()).any()
        ):
            logger.warning(
                "This is not the corpus that the table was built from, so the matrix will not match it."
            )
        matrix = compute_pmi_matrix(counter, rows.index.tolist())
    return pd.DataFrame(matrix, index=rows["token"].tolist(), columns=rows["token"].tolist())


def build_table(config: RelevanceBuildConfig, distributed: DistributedContext) -> RelevanceTable:
    """Tokenize `config.corpus` and return its table. The ranks of `distributed` split the counting."""
    documents = to_corpus(config.corpus)
    tokenizer = TextTokenizer.load(config.tokenizer, config.runs_directory)
    progress = config.progress and distributed.is_rank_zero
    with tokenize_corpus(documents, tokenizer, progress=progress) as tokenized:
        table = compute_relevance(
            tokenized,
            tokenizer,
            config.select(RelevanceSettings),
            memory=config.memory_bytes,
            threads=config.threads,
            progress=progress,
            distributed=distributed,
        )
    if isinstance(documents, Corpus):
        table.corpus["sources"] = sorted(documents.sources)
        table.corpus["text_column"] = documents.text_column
        table.corpus["document"] = documents.document
    return table


def compute_relevance(
    corpus: TokenizedCorpus,
    tokenizer: TextTokenizer,
    settings: RelevanceSettings,
    *,
    memory: int | None = None,
    threads: int | None = None,
    progress: bool,
    distributed: DistributedContext,
    clamp_mean_rate: bool = False,
) -> RelevanceTable:
    """Return the table of a tokenized corpus. Each language of a multilingual one is counted separately.

    With `clamp_mean_rate`, a corpus that cannot reach `settings.mean_rate` gets the highest mean rate that
    it can reach. Without it, that raises `InputError`.
    """

    def compute_table(tokenized: TokenizedCorpus, *, clamp: bool) -> RelevanceTable:
        counter = _create_counter(
            tokenized, tokenizer, settings, memory=memory, threads=threads, progress=progress
        )
        inputs_hash = hash_json([asdict(tokenized.summary), tokenizer.fingerprint, repr(settings)])
        distributed.check_same_values({"their hash": inputs_hash}, "corpora, tokenizers or settings")
        relevance = compute_token_relevance(counter, distributed)
        if distributed.is_rank_zero:
            _warn_of_unknown_tokens(tokenizer, counter)
        is_whole_word = find_whole_words(tokenizer)
        rates = assign_rates(
            relevance, counter.counts, is_whole_word, tokenizer.special_ids, settings, clamp_mean_rate=clamp
        )
        columns = {
            "token": tokenizer.tokens,
            "count": counter.counts,
            "relevance": relevance,
            "rate": rates.masking_rates,
            "weight": rates.loss_weights,
            "whole_word": is_whole_word,
        }
        return RelevanceTable(
            tokens=pd.DataFrame(columns).rename_axis("id"),
            settings=settings,
            ceiling=rates.ceiling,
            corpus=_describe_corpus(tokenized),
            tokenizer=tokenizer,
        )

    if not corpus.languages:
        return compute_table(corpus, clamp=clamp_mean_rate)
    # A small language may repeat too few words to reach the mean rate.
    tables = {name: compute_table(tokenized, clamp=True) for name, tokenized in corpus.languages.items()}
    return merge_language_tables(tables, _describe_corpus(corpus))


def _create_counter(
    corpus: TokenizedCorpus,
    tokenizer: TextTokenizer,
    settings: RelevanceSettings,
    *,
    memory: int | None,
    threads: int | None,
    progress: bool,
) -> CooccurrenceCounter:
    return CooccurrenceCounter(
        corpus,
        len(tokenizer.tokens),
        window=settings.window,
        segment=settings.segment,
        memory_bytes=get_memory_budget(memory),
        thread_count=threads or count_usable_cores(),
        progress=progress,
    )


def _describe_corpus(corpus: TokenizedCorpus) -> CorpusMetadata:
    summary = asdict(corpus.summary)
    del summary["dtype"]
    return cast(CorpusMetadata, summary)


def _warn_of_unknown_tokens(tokenizer: TextTokenizer, counter: CooccurrenceCounter) -> None:
    unknown_fraction = tokenizer.compute_special_fraction(counter.counts)
    if unknown_fraction > _UNKNOWN_WARNING_FRACTION:
        logger.warning(
            f"{unknown_fraction:.1%} of this corpus is unknown to {tokenizer.name}. Those tokens are never "
            "masked, so the other tokens' rates rise to reach the mean. Is it the right tokenizer?"
        )
