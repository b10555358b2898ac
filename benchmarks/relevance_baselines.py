"""The baselines of `relevance build`: tokenizing alone, and the definition in pure Python. Prints JSON."""

import json
import math
import sys
import time
from collections import Counter
from collections.abc import Sequence

from factlab.core.corpus import Corpus
from factlab.core.tokenization.text_tokenizer import TextTokenizer

BATCH_SIZES = (100, 1000, 10_000)
REFERENCE_TOKENS = 100_000


def compute_reference_relevance(
    documents: Sequence[Sequence[int]], window: int = 10, segment: int = 128
) -> dict[int, float]:
    """Return the relevance of each token id that occurs. tests/relevance uses this as a reference too."""
    pair_counts: Counter[tuple[int, int]] = Counter()
    marginals: Counter[int] = Counter()
    for ids in documents:
        for i, a in enumerate(ids):
            for j in range(max(0, i - window), min(len(ids), i + window + 1)):
                if j != i:
                    pair_counts[a, ids[j]] += 1
                    marginals[a] += 1
    total = marginals.total()
    pmi = {
        (a, b): math.log(count * total / (marginals[a] * marginals[b]))
        for (a, b), count in pair_counts.items()
    }
    occurrence_scores: dict[int, list[float]] = {}
    for ids in documents:
        for start in range(0, len(ids), segment):
            segment_ids = ids[start : start + segment]
            for i, a in enumerate(segment_ids):
                score = sum(pmi.get((a, b), 0.0) for j, b in enumerate(segment_ids) if j != i)
                occurrence_scores.setdefault(a, []).append(score)
    return {token: sum(scores) / len(scores) for token, scores in occurrence_scores.items()}


def time_tokenizer(tokenizer: TextTokenizer, documents: list[str], batch_size: int) -> tuple[float, int]:
    """Return the seconds that tokenizing takes, and the number of tokens."""
    start_time = time.perf_counter()
    token_count = 0
    for start in range(0, len(documents), batch_size):
        batch = documents[start : start + batch_size]
        token_count += sum(map(len, tokenizer.backend.encode_batch_fast(batch, add_special_tokens=False)))
    return time.perf_counter() - start_time, token_count


def time_reference(tokenizer: TextTokenizer, documents: list[str]) -> tuple[float, int]:
    """Return the seconds that the first `REFERENCE_TOKENS` or so take, and their exact number."""
    start_time = time.perf_counter()
    encoded_documents = []
    token_count = 0
    for document in documents:
        encoded_documents.append(tokenizer.encode(document))
        token_count += len(encoded_documents[-1])
        if token_count >= REFERENCE_TOKENS:
            break
    compute_reference_relevance(encoded_documents)
    return time.perf_counter() - start_time, token_count


def main(tokenizer_name: str, *sources: str) -> None:
    """Time both baselines. Reading, loading the tokenizer and tuning the batch size are not timed."""
    tokenizer = TextTokenizer.load(tokenizer_name)
    documents = list(Corpus(*sources))
    batch_size = min(BATCH_SIZES, key=lambda size: time_tokenizer(tokenizer, documents[::20], size))
    timings = {
        "tokenizer": time_tokenizer(tokenizer, documents, batch_size),
        "reference": time_reference(tokenizer, documents),
    }
    print(json.dumps(timings))


if __name__ == "__main__":
    main(*sys.argv[1:])
