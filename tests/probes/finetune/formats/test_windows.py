"""Windows against the tokenizer's overflow, and best spans against an exhaustive search."""

import random
import re

import numpy as np
import pytest

from factlab.core.data.encoding import SpecialTokenTemplate
from factlab.probes.finetune.formats.windows import MAX_ANSWER_TOKENS, ContextWindows
from factlab.probes.finetune.tasks.squad_data import SquadExample
from support.builders import build_tokenizer, generate_documents

TOKENIZER_KINDS = ["cased", "byte-level", "sentencepiece"]


def generate_examples(seed, count=12):
    """Every fourth example is unanswerable, and the last repeats a context."""
    rng, examples = random.Random(seed), []
    for index, document in enumerate(generate_documents(seed, count, 60)):
        context = document.replace(" the ", "  the\n")
        words = list(re.finditer(r"\S+", context))
        first_word = rng.randrange(len(words))
        start, end = words[first_word].start(), rng.choice(words[first_word : first_word + 3]).end()
        answers, answer_start = ((context[start:end],), start) if index % 4 else ((), None)
        examples.append(
            SquadExample(str(index), rng.choice(["in", "the of ?"]), context, answers, answer_start)
        )
    return [*examples, examples[1]._replace(id="repeated", question="of")]


def build_windows(tokenizer, examples, max_length, stride):
    return ContextWindows(examples, tokenizer, SpecialTokenTemplate(tokenizer, 2), max_length, stride)


def encode_reference(tokenizer, examples, max_length, stride):
    return tokenizer(
        [example.question for example in examples],
        [example.context for example in examples],
        truncation="only_second",
        max_length=max_length,
        stride=stride,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )


def list_context_tokens(encoding, window_index):
    """Return (position, start offset, end offset) for each context token of a window."""
    offsets = encoding["offset_mapping"][window_index]
    sequence_ids = encoding.sequence_ids(window_index)
    return [(position, *offsets[position]) for position, id_ in enumerate(sequence_ids) if id_ == 1]


@pytest.mark.parametrize("tokenizer_kind", TOKENIZER_KINDS)
@pytest.mark.parametrize(("max_length", "stride"), [(40, 13), (48, 0), (400, 128)])
def test_inputs_and_targets_match_tokenizer(tokenizer_kind, max_length, stride):
    tokenizer, examples = build_tokenizer(tokenizer_kind), generate_examples(max_length)
    windows = build_windows(tokenizer, examples, max_length, stride)
    reference = encode_reference(tokenizer, examples, max_length, stride)
    ids, lengths, _ = windows.inputs.pack(np.arange(len(windows.inputs)))
    assert [row.tolist() for row in np.split(ids, lengths.cumsum()[:-1])] == reference["input_ids"]
    located_ids = set()
    for window_index, (first, last) in enumerate(windows.compute_targets()):
        example = examples[reference["overflow_to_sample_mapping"][window_index]]
        if first:
            offsets = reference["offset_mapping"][window_index]
            assert example.context[offsets[first][0] : offsets[last][1]].strip() == example.answers[0]
            located_ids.add(example.id)
        elif example.answers:  # a part is outside the window, perhaps one byte of a character
            tokens = list_context_tokens(reference, window_index)
            answer_end = example.answer_start + len(example.answers[0])
            assert tokens[0][1] >= example.answer_start - 1 or tokens[-1][2] <= answer_end
    assert stride == 0 or len(located_ids) >= sum(bool(example.answers) for example in examples) - 1


@pytest.mark.parametrize("tokenizer_kind", TOKENIZER_KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_best_spans_match_exhaustive_search(tokenizer_kind, seed):
    tokenizer, examples = build_tokenizer(tokenizer_kind), generate_examples(seed)
    windows = build_windows(tokenizer, examples, 64, 21)
    reference = encode_reference(tokenizer, examples, 64, 21)
    logits = np.random.default_rng(seed).normal(size=(windows.inputs.lengths.sum(), 2)).astype(np.float32)
    candidates, null_scores = [[] for _ in examples], [[] for _ in examples]
    for window_index, window_logits in enumerate(np.split(logits, windows.inputs.lengths.cumsum()[:-1])):
        example_index = reference["overflow_to_sample_mapping"][window_index]
        tokens = [token for token in list_context_tokens(reference, window_index) if token[1] < token[2]]
        null_scores[example_index].append(window_logits[0].sum())
        candidates[example_index] += [
            (window_logits[first, 0] + window_logits[last, 1], start, end)
            for first, start, _ in tokens
            for last, _, end in tokens
            if 0 <= last - first < MAX_ANSWER_TOKENS
        ]
    span_scores, starts, ends = zip(*map(max, candidates), strict=True)
    actual = windows.find_best_spans(logits)
    assert (tuple(actual.starts), tuple(actual.ends)) == (starts, ends)
    assert actual.null_margins == pytest.approx(
        np.subtract(list(map(min, null_scores)), span_scores), abs=1e-5
    )


def test_windows_handle_long_question_and_empty_context():
    examples = [
        SquadExample("a", "the " * 9000, "in " * 99, (), None),
        SquadExample("b", "in", "\N{ZERO WIDTH SPACE}", (), None),
    ]
    windows = build_windows(build_tokenizer("cased"), examples, 60, 20)
    assert windows.is_truncated.tolist() == [True, False]
    assert windows.inputs.lengths.max() == 60
    assert windows.window_counts.tolist() == [5, 1]
    spans = windows.find_best_spans(np.zeros((windows.inputs.lengths.sum(), 2), np.float32))
    assert (spans.ends - spans.starts).tolist() == [2, 0]
