"""Writes the inputs that all runs of a study share: a document sample, a tokenizer and a relevance table."""

import heapq
from pathlib import Path

import orjson
import xxhash

from ...core.corpus import Corpus
from ...core.distributed import DistributedContext
from ...core.errors import InputError
from ...core.io.atomic import atomic_directory, atomic_rmtree, atomic_write
from ...core.terminal import progress_bar
from ..config import PretrainRecipe
from ..data.dataset import load_pretraining_dataset
from ..data.relevance import build_relevance_table
from ..model_init import load_tokenizer
from ..tokenizer import train_tokenizer


def write_document_sample(corpus: Corpus, document_count: int, path: Path, *, progress: bool) -> None:
    """Write the documents with the lowest hashes, which are a random sample independent of file order."""
    with progress_bar("Sampling", corpus.size, show=progress) as on_progress:
        texts = (text for text in corpus.read_documents(on_progress) if text.strip())
        sample = heapq.nsmallest(
            document_count, texts, key=lambda text: xxhash.xxh3_64_intdigest(text.encode())
        )
    if not sample:
        raise InputError(f"{', '.join(corpus.sources)} has no text.")
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(orjson.dumps({"text": text}) + b"\n" for text in sample)


def write_tokenizer(
    corpus: Corpus, vocab_size: int, smoothing: float | None, directory: Path, *, progress: bool
) -> None:
    """Train a tokenizer, and save it in `directory`, which is replaced if it exists."""
    tokenizer = train_tokenizer(corpus, vocab_size=vocab_size, smoothing=smoothing, progress=progress)
    if directory.exists():
        atomic_rmtree(directory)
    with atomic_directory(directory) as temporary_directory:
        tokenizer.save_pretrained(temporary_directory)


def write_relevance_table(
    corpus: Corpus, tokenizer_source: str, recipe: PretrainRecipe, path: Path, *, progress: bool
) -> None:
    """Build the table from all documents, truncated as for training, so that its mean rate holds there."""
    tokenizer = load_tokenizer(tokenizer_source, path.parent)
    with load_pretraining_dataset(corpus, tokenizer, recipe, 0, progress=progress) as dataset:
        build_relevance_table(dataset, DistributedContext(), progress=progress).save(path)
