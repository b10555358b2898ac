import random

import numpy as np
import pytest

from factlab.core.data.encoding import SpecialTokenTemplate, TokenizedTexts, truncate_lengths
from support.builders import build_tokenizer, generate_documents, generate_edge_case_texts


@pytest.mark.parametrize("tokenizer_type", ["cased", "byte-level", "sentencepiece", "funnel"])
@pytest.mark.parametrize("text_count", [1, 2])
@pytest.mark.parametrize("max_length", [16, 17, 200])
def test_model_inputs_match_tokenizer(tokenizer_type, text_count, max_length):
    tokenizer = build_tokenizer(tokenizer_type)
    rng = random.Random(max_length)
    texts = [*generate_edge_case_texts(text_count, 40), *generate_documents(text_count, 20, 14)]
    columns = [rng.choices(texts, k=150) for _ in range(text_count)]
    expected = tokenizer(*columns, truncation=True, max_length=max_length, split_special_tokens=True)

    tokenized_columns = [TokenizedTexts.encode(column, tokenizer) for column in columns]
    template = SpecialTokenTemplate(tokenizer, text_count)
    counts = truncate_lengths(
        [column.counts for column in tokenized_columns], max_length - template.special_token_count
    )
    inputs = template.join(tokenized_columns, [column.starts for column in tokenized_columns], counts)
    rows = np.random.default_rng(0).permutation(150)
    ids, lengths, token_types = inputs.pack(rows)

    assert lengths.tolist() == [len(expected["input_ids"][row]) for row in rows]
    assert ids.tolist() == [token_id for row in rows for token_id in expected["input_ids"][row]]
    expected_types = [type_id for row in rows for type_id in expected.get("token_type_ids", [[0]] * 150)[row]]
    if token_types is None:
        assert not any(expected_types)
    else:
        assert token_types.tolist() == expected_types
