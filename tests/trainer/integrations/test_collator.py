from itertools import groupby

import pytest
import torch

from factlab.core.errors import InputError
from factlab.trainer import MaskingCollator
from support.builders import build_tokenizer


@pytest.mark.parametrize("tokenizer_type", ["cased", "byte-level", "sentencepiece"])
def test_collator_pads_and_labels_only_text_tokens(tokenizer_type):
    tokenizer = build_tokenizer(tokenizer_type)
    texts = ["Paris is in France and Rome is not", "Paris"]
    examples = [dict(tokenizer(text), text=text) for text in texts]
    batch = MaskingCollator(tokenizer, rate=1)(examples)
    expected = tokenizer(texts, padding=True, return_tensors="pt")
    is_text = ~torch.isin(expected["input_ids"], torch.tensor(tokenizer.all_special_ids))
    assert torch.equal(batch["labels"], expected["input_ids"].where(is_text, -100))
    assert torch.equal(batch["attention_mask"], expected["attention_mask"])
    tensor_examples = [{key: torch.tensor(example[key]) for key in expected} for example in examples]
    assert torch.equal(MaskingCollator(tokenizer, rate=1)(tensor_examples)["labels"], batch["labels"])


def test_collator_follows_table_and_torch_seed(table):
    token_id = table.tokens["rate"].idxmax()
    collator = MaskingCollator(build_tokenizer("cased"), table)
    examples = [{"input_ids": [token_id] * 20_000}]
    torch.manual_seed(0)
    first_labels, second_labels = collator(examples)["labels"], collator(examples)["labels"]
    torch.manual_seed(0)
    assert torch.equal(first_labels, collator(examples)["labels"])
    assert not torch.equal(first_labels, second_labels)
    assert (first_labels == token_id).float().mean() == pytest.approx(table.tokens["rate"].max(), abs=0.015)


def test_collator_rejects_table_of_another_tokenizer(table):
    with pytest.raises(InputError, match="another tokenizer"):
        MaskingCollator(build_tokenizer("uncased"), table)


@pytest.mark.parametrize(
    ("options", "expected_lengths"),
    [({"masking": "word"}, {1, 2, 3, 4, 5}), ({"phrases": ["Rome Paris"]}, {2, 3, 5})],
)
def test_collator_masks_whole_words_and_phrases(options, expected_lengths):
    tokenizer = build_tokenizer("cased")
    examples = [tokenizer("Parisxq Rome Paris"), tokenizer("Parisxq")] * 50
    torch.manual_seed(0)
    has_label = MaskingCollator(tokenizer, rate=0.5, **options)(examples)["labels"] != -100
    run_lengths = set()
    for row in has_label.tolist():
        run_lengths |= {len(list(run)) for is_selected, run in groupby(row) if is_selected}
    assert run_lengths == expected_lengths
    assert (has_label[:, 1] == has_label[:, 3]).all()


def test_collator_requires_phrases_for_phrase_masking():
    with pytest.raises(InputError, match="needs `phrases`"):
        MaskingCollator(build_tokenizer("cased"), masking="phrase")
