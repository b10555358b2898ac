"""The tokenized corpus, split into training and held-out sequences."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...core.corpus import Corpus
from ...core.corpus.cache import CorpusSummary, tokenize_corpus
from ...core.corpus.versions import LEGACY_TEXT_VERSION, build_version_record
from ...core.data.sequences import Sequences
from ...core.io.hashing import hash_arrays, hash_json
from ...core.io.text import read_all_lines
from ...core.tokenization.encoding import get_special_token_ids
from ...core.tokenization.text_tokenizer import TextTokenizer
from ..config import PretrainRecipe


@dataclass(frozen=True, kw_only=True)
class PretrainingDataset:
    """A corpus as sequences. It does not depend on the arm, the seed or the objective.

    Attributes:
        languages: The number of documents in each language. Empty for a corpus without languages.
        settings: The hashes and options that identify the sequences. They are part of a run's settings.
    """

    tokenizer: TextTokenizer
    summary: CorpusSummary
    training: Sequences
    held_out: Sequences
    languages: dict[str, int]
    settings: dict[str, Any]


@contextmanager
def load_pretraining_dataset(
    corpus: Corpus | Iterable[str],
    tokenizer: Any,
    recipe: PretrainRecipe,
    held_out: int | None,
    *,
    progress: bool,
) -> Iterator[PretrainingDataset]:
    """Tokenize `corpus`, and hold out `held_out` sequences. The tokens are valid only within the context."""
    text_tokenizer = TextTokenizer.load(tokenizer)
    with tokenize_corpus(corpus, text_tokenizer, progress=progress) as tokenized:
        offsets, text_version = np.asarray(tokenized.offsets), tokenized.summary.text_version
        sequences = Sequences.from_documents(
            np.asarray(tokenized.tokens), offsets, get_special_token_ids(tokenizer), recipe.length, recipe.cut
        )
        training_sequences, held_out_sequences = sequences.split(held_out, text_version)
        settings: dict[str, Any] = {
            "corpus": hash_arrays(sequences.tokens, offsets),
            "vocabulary": hash_json(text_tokenizer.tokens)[:16],
            "length": recipe.length,
            "cut": recipe.cut,
            "held_out": len(held_out_sequences),
            **build_version_record(text_version),
        }
        languages = {name: subset.summary.documents for name, subset in tokenized.languages.items()}
        if languages:
            settings["languages"] = languages
        yield PretrainingDataset(
            tokenizer=text_tokenizer,
            summary=tokenized.summary,
            training=training_sequences,
            held_out=held_out_sequences,
            languages=languages,
            settings=settings,
        )


def exclude_parallel_text(
    dataset: PretrainingDataset, paths: Sequence[Path], tokenizer: Any
) -> PretrainingDataset:
    """Remove the held-out sequences that are also lines of the parallel files, which are all trained on."""
    held_out = dataset.held_out
    if not (paths and len(held_out)) or dataset.summary.text_version == LEGACY_TEXT_VERSION:
        return dataset
    texts = (
        text
        for path in paths
        for line in read_all_lines(path, "\n")
        for text in {line.strip(), line.rstrip("\r\n")}
    )
    with tokenize_corpus(texts, dataset.tokenizer, progress=False) as tokenized:
        token_ids, offsets = np.asarray(tokenized.tokens), np.asarray(tokenized.offsets)
        parallel_hashes = Sequences.from_documents(
            token_ids, offsets, get_special_token_ids(tokenizer), dataset.settings["length"], "whole"
        ).compute_hashes()
    return replace(dataset, held_out=held_out.select(~np.isin(held_out.compute_hashes(), parallel_hashes)))
