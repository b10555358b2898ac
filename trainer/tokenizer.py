"""Trains a WordPiece tokenizer, for `pretrain tokenizer` and `train_tokenizer`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from annotated_types import Interval
lazy import numpy as np
lazy from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
lazy from transformers import BertTokenizer

from ..core.config import Config, Flag, expand_arguments
from ..core.corpus.sources import Corpus, to_corpus, validate_documents
from ..core.errors import InputError
from ..core.logs import get_logger
from ..core.terminal import ProgressCallback, progress_bar
from ..core.training.config import DEFAULT_SMOOTHING

logger = get_logger(__name__)

type LazyBertTokenizer = BertTokenizer

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PAPER_VOCABULARY_SIZE = 100_000
VOCABULARY_LIMITS = (100, 2_000_000)
MODEL_MAX_LENGTH = 512
_CHARACTER_COVERAGE = 0.9999
_CODE_POINT_COUNT = 0x110000
_CHUNK_CHARACTERS = 2**16  # `WordPieceTrainer` needs about 100 bytes for each character of a chunk


@dataclass(frozen=True, kw_only=True)
class TokenizerTrainingConfig(Config):
    help_group = "Tokenizer"

    vocab_size: Annotated[
        int, Flag("The number of tokens.", "N"), Interval(ge=VOCABULARY_LIMITS[0], le=VOCABULARY_LIMITS[1])
    ] = PAPER_VOCABULARY_SIZE
    cased: Annotated[bool, Flag("Keep case and accents.")] = False
    smoothing: Annotated[
        float | None,
        Flag(
            "Sample each language in proportion to its size to this power: 1 is proportional, 0 uniform. "
            f"Default: {DEFAULT_SMOOTHING}.",
            "X",
        ),
        Interval(ge=0, le=1),
    ] = None
    progress: bool = True


@dataclass(frozen=True)
class _TokenizerArguments(TokenizerTrainingConfig):
    corpus: Corpus | str | Path | Iterable[str]


@expand_arguments(_TokenizerArguments)
def train_tokenizer(arguments: _TokenizerArguments) -> LazyBertTokenizer:
    """Return a WordPiece tokenizer trained on `corpus`: a `Corpus`, a path or an iterable of documents.

    The vocabulary is deterministic. The corpus is read twice, so an iterable is first copied to a list.
    """
    tokenizer, _ = train_wordpiece(arguments.corpus, arguments)
    return tokenizer


def train_wordpiece(
    corpus: Corpus | str | Path | Iterable[str], config: TokenizerTrainingConfig
) -> tuple[BertTokenizer, dict[str, float]]:
    """Return the tokenizer, and each language's fraction of the bytes that it was trained on."""
    text = _TokenizerTrainingText(to_corpus(corpus), config)
    backend = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=not config.cased)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    alphabet = _select_alphabet(text.iterate_chunks("Counting characters"), backend, config.vocab_size)
    # The trainer breaks ties by id, and numbers these pieces at random unless they are special tokens.
    continuation_pieces = [f"##{char}" for char in alphabet if len(_split_words(backend, f"a{char}")) == 1]
    trainer = trainers.WordPieceTrainer(
        vocab_size=config.vocab_size,
        special_tokens=SPECIAL_TOKENS + continuation_pieces,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    backend.train_from_iterator(text.iterate_chunks("Counting words"), trainer)
    vocabulary = backend.get_vocab(with_added_tokens=False)
    if len(vocabulary) < config.vocab_size:
        logger.warning(
            f"Nothing is left to merge at {len(vocabulary):,} tokens, so the vocabulary stops there."
        )
    tokenizer = BertTokenizer(
        vocab=vocabulary, do_lower_case=not config.cased, model_max_length=MODEL_MAX_LENGTH
    )
    return tokenizer, text.language_fractions


class _TokenizerTrainingText:
    """Text that can be read repeatedly, with the larger languages subsampled according to `smoothing`."""

    def __init__(self, corpus: Corpus | Iterable[str], config: TokenizerTrainingConfig) -> None:
        self._source = corpus if isinstance(corpus, Corpus) else list(validate_documents(corpus))
        self._languages = corpus.languages if isinstance(corpus, Corpus) else {}
        if config.smoothing is not None and not self._languages:
            raise InputError("--smoothing is for corpora with languages, as in de=texts/.")
        smoothing = DEFAULT_SMOOTHING if config.smoothing is None else config.smoothing
        self._sampling_rates = _compute_sampling_rates(self._languages, smoothing)
        self._sampled_bytes: dict[str, int] = {}
        self._show_progress = config.progress

    @property
    def language_fractions(self) -> dict[str, float]:
        """Each language's fraction of the bytes in the last complete pass."""
        total_bytes = sum(self._sampled_bytes.values())
        return {language: size / total_bytes for language, size in self._sampled_bytes.items()}

    def iterate_chunks(self, label: str) -> Iterator[str]:
        """Yield the documents, with long ones split at spaces into about `_CHUNK_CHARACTERS` each."""
        total_bytes = self._source.size if isinstance(self._source, Corpus) else None
        with progress_bar(label, total_bytes, show=self._show_progress) as on_progress:
            for document in self._iterate_documents(on_progress):
                start = 0
                while start < len(document):
                    stop = document.find(" ", start + _CHUNK_CHARACTERS) + 1 or len(document)
                    yield document[start:stop]
                    start = stop

    def _iterate_documents(self, on_progress: ProgressCallback) -> Iterator[str]:
        if self._languages:
            for language in self._languages:
                yield from self._sample_language(language, on_progress)
        elif isinstance(self._source, Corpus):
            yield from self._source.read_documents(on_progress)
        else:
            yield from self._source

    def _sample_language(self, language: str, on_progress: ProgressCallback) -> Iterator[str]:
        """Yield evenly spaced documents whose bytes make up the language's sampling rate."""
        read_bytes = sampled_bytes = 0
        for document in filter(str.strip, self._languages[language].read_documents(on_progress)):
            size = len(document.encode())
            read_bytes += size
            if not sampled_bytes or sampled_bytes + size / 2 <= self._sampling_rates[language] * read_bytes:
                sampled_bytes += size
                yield document
        self._sampled_bytes[language] = sampled_bytes


def _compute_sampling_rates(languages: dict[str, Corpus], smoothing: float) -> dict[str, float]:
    """Return the fraction of each language's bytes to use. It is 1 for the smallest language."""
    sizes = {}
    for language, corpus in languages.items():
        sizes[language] = sum(len(document.encode()) for document in corpus)
        if not sizes[language]:
            raise InputError(f"The corpus of {language} has no text.")
    return {language: (size / min(sizes.values())) ** (smoothing - 1) for language, size in sizes.items()}


def _split_words(backend: Tokenizer, text: str) -> list[str]:
    normalized_text = backend.normalizer.normalize_str(text)
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(normalized_text)]


def _select_alphabet(chunks: Iterable[str], backend: Tokenizer, vocab_size: int) -> list[str]:
    """Return the most frequent normalized characters, sorted.

    They make up a tenth of the vocabulary, or up to half if that is needed to reach `_CHARACTER_COVERAGE`.
    """
    code_point_counts = np.zeros(_CODE_POINT_COUNT, np.int64)
    for chunk in chunks:
        np.add.at(code_point_counts, np.frombuffer(chunk.encode("utf-32-le"), np.uint32), 1)
    char_counts: Counter[str] = Counter()
    for code_point in np.flatnonzero(code_point_counts).tolist():
        for char in "".join(_split_words(backend, chr(code_point))):
            char_counts[char] += int(code_point_counts[code_point])
    if not char_counts:
        raise InputError("The corpus has no text.")
    max_size = (vocab_size - len(SPECIAL_TOKENS)) // 2  # each character may need a ## piece too
    candidates = char_counts.most_common(max_size)
    coverage = np.cumsum([count for _, count in candidates]) / char_counts.total()
    required_size = int(np.searchsorted(coverage, _CHARACTER_COVERAGE)) + 1
    return sorted(char for char, _ in candidates[: max(required_size, vocab_size // 10)])
