"""Clozes that follow a context, such as few-shot examples, whose tokens are not scored."""

from collections.abc import Callable, Sequence
from typing import Self

from .cloze import Cloze, count_shared_tokens

type TokenIds = tuple[int, ...]

_DUMMY_WORD = "x"


class ContextCloze(tuple[str, ...]):
    """A cloze whose first text starts with `context`. Its special tokens are already placeholders."""

    context: str

    def __new__(cls, context: str, cloze: Cloze) -> Self:
        instance = super().__new__(cls, (context + cloze[0], *cloze[1:]))
        instance.context = context
        return instance


def get_context(cloze: Cloze) -> str:
    return cloze.context if isinstance(cloze, ContextCloze) else ""


def encode_statements(
    encode: Callable[[Sequence[str]], Sequence[TokenIds]], statements: Sequence[tuple[Cloze, str]]
) -> list[tuple[TokenIds, int]]:
    """Return each filled cloze's ids for a causal model, and the index of the first token to score.

    The tokens before that index are the same for all statements with one context, so omitting them from the
    score changes no rank. `encode` adds the start token.
    """
    texts = [answer.join(cloze) for cloze, answer in statements]
    contexts = [get_context(cloze) for cloze, _ in statements]
    if not any(contexts):
        return [(ids, 1) for ids in encode(texts)]
    unique_contexts = list(dict.fromkeys(contexts))
    start_ids, *rows = encode(
        ["", *(context + word for context in unique_contexts for word in ("", _DUMMY_WORD))]
    )
    # Trailing whitespace may be tokenized differently before a word, and then belongs to the statement.
    encoded_contexts = {
        context: (ids, max(1, count_shared_tokens(ids, continued_ids)))
        for context, ids, continued_ids in zip(unique_contexts, rows[::2], rows[1::2], strict=True)
    }
    encoded = []
    for text, context, ids in zip(texts, contexts, encode(texts), strict=True):
        context_ids, start = encoded_contexts[context]
        if ids[:start] != context_ids[:start]:  # a token spans the boundary
            ids = context_ids + encode([text.removeprefix(context)])[0][len(start_ids) :]
        encoded.append((ids, start))
    return encoded
