import json
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from factlab.core.errors import InputError
from factlab.probes.qa import sources
from factlab.probes.qa.config import QaConfig
from factlab.probes.qa.data import load_qa_data, locate_sources
from factlab.probes.qa.matching import match_popqa
from support.builders import write_json_lines

ROWS = [{"question": f"Who is person {number:03}", "answer": [f"name{number:03}"]} for number in range(40)]


def load_data(questions, **options):
    config = QaConfig(questions, **options)
    return load_qa_data(config, locate_sources(config))


def list_rows(data):
    return [request.question.row for request in data.requests]


@pytest.mark.parametrize(
    "row",
    [
        {"Question": "Where?", "Answer": "Rome | Roma"},
        {"Question": "Where?", "Correct Answers": "Rome; Roma"},
        {"question": "Where?", "answer": "Rome", "aliases": "Rome;Roma"},
        {"query": "Where?", "golden_answers": ["Rome", "Roma", ""]},
        {"question": "Where?", "answers": "['Rome', 'Roma']"},
        {"question": "Where?", "answer": "Rome", "aliases": '["Roma"]'},
        {"question": "Where?", "answer": {"value": "Rome", "aliases": ["Roma"]}},
        {"question": "Where?", "answers": {"text": ["Rome", "Roma"], "answer_start": [1, 2]}},
    ],
)
def test_load_qa_data_reads_common_layouts(row):
    for table in (write_json_lines(Path("rows.jsonl"), [row]), pd.DataFrame([row])):
        ((question, _),) = load_data(table).requests
        assert (question.question, question.answers) == ("Where?", ["Rome", "Roma"])


def test_load_qa_data_applies_table_options_and_counts_empty_cells():
    Path("rows.csv").write_text("Frage;Jahr\nWann ö?;1879.0\nWo?;\n;1900.0\n", encoding="cp1252")
    data = load_data("rows.csv", columns=["question=Frage", "answers=Jahr"], encoding="cp1252")
    assert [(row.question, row.answers) for row in data.scored_questions] == [("Wann ö?", ["1879"])]
    assert data.count_skipped() == {"qa": {"empty answer": 1, "empty question": 1}}


@pytest.mark.parametrize(
    ("questions", "options", "message"),
    [
        ("popq", {}, "Did you mean popqa"),
        ("nq-open", {"data": "."}, "has no file named"),
        (ROWS, {"data": "."}, "--data applies"),
        (ROWS, {"num_fewshot": 40}, "at most 39"),
        (ROWS, {"num_fewshot": 0, "examples": ROWS}, "no effect"),
        ([{"question": "Why?", "answer": " "}], {}, "no row with both"),
        ([{"question": "Why?", "answer": "[a, b]"}], {}, "row 1: .* without quotes"),
        ([{"question": "Why?", "choices": ["x", "y"], "answer": 1}], {}, "'1' refers to a choice"),
        ([{"question": "Why?", "Option A": "x", "answer": "A"}], {}, "in the column 'Option A'"),
        ([{"question": "x" * 100_001, "answer": "a"}], {}, "over 100,000 characters"),
    ],
)
def test_load_qa_data_refuses_invalid_input(questions, options, message):
    with pytest.raises(InputError, match=message):
        load_data(questions, **options)


def test_limit_is_nested_and_independent_of_examples():
    small, large, full = (load_data(ROWS, num_fewshot=5, limit=limit) for limit in (10, 20, None))
    assert [len(data.requests) for data in (small, large, full)] == [10, 20, 35]
    assert set(list_rows(small)) < set(list_rows(large))
    assert set(list_rows(load_data(ROWS, limit=10))) & set(list_rows(full)) <= set(list_rows(small))
    assert len({request.examples for data in (small, large, full) for request in data.requests}) == 1


def test_examples_file_leaves_all_questions_scored():
    data = load_data(ROWS[:30], examples=ROWS[30:])
    assert (len(data.requests), data.example_count) == (30, 5)


def test_local_benchmark_is_verbatim_and_partial():
    write_json_lines(Path("data/nq-open/NQ-open.dev.jsonl"), [{"question": "how", "answer": ["5\xa0m|s"]}])
    write_json_lines(Path("data/nq-open/NQ-open.efficientqa.dev.1.1.jsonl"), ROWS)
    for path in ("data", "data/nq-open", "data/nq-open/NQ-open.dev.jsonl"):
        data = load_data("NQ_open", data=path, num_fewshot=2)
        ((question, examples),) = data.requests
        assert (question.answers, len(examples)) == (["5\xa0m|s"], 2)
        assert data.partial == ["1 rows, and the official data has 3,610"]


def test_triviaqa_download_shows_first_alias_of_training_rows(monkeypatch):
    def load_rows(dataset, config, split):
        answer = {"value": f"{split} value", "aliases": [f"{split} alias", f"{split} value"]}
        return [{"question": f"{split}?", "answer": answer, "search_results": {"url": []}}]

    monkeypatch.setattr(sources, "load_hub_rows", load_rows)
    data = load_data("triviaqa", num_fewshot=1)
    assert (data.origin, data.requests[0].examples) == ("official", (("train?", "train alias"),))


def test_official_files_are_complete_and_edited_copy_is_partial(shared):
    assert load_data("nq-open", data=shared / "data", num_fewshot=5).partial == []
    lines = (shared / "data/nq-open/NQ-open.dev.jsonl").read_text(encoding="utf-8").splitlines()
    write_json_lines(Path("edited.jsonl"), [*map(json.loads, lines[1:]), ROWS[0]])
    assert load_data("nq-open", data="edited.jsonl").partial == ["other rows than the official data has"]


def test_official_popqa_has_known_baselines_and_few_prefixes(shared):
    data = load_data("popqa", data=shared / "data")
    assert (len(data.requests), data.partial) == (14_267, [])
    assert {len(request.examples) for request in data.requests} == {15}
    assert len({request.examples for request in data.requests}) < 200
    echo_count = majority_count = 0
    for questions in data.group_by_score_key().values():
        ((majority, _),) = Counter(question.shown_answer for question in questions).most_common(1)
        echo_count += sum(match_popqa(question.question, question.answers) for question in questions)
        majority_count += sum(match_popqa(majority, question.answers) for question in questions)
    assert [round(count / 14_267, 3) for count in (echo_count, majority_count)] == [0.030, 0.085]


def test_load_qa_data_keeps_semicolon_in_singular_column():
    (question,) = load_data([{"question": "Which?", "answer": "Steins;Gate"}]).scored_questions
    assert question.answers == ["Steins;Gate"]


def test_load_qa_data_warns_of_repeated_question_with_other_answers(capsys):
    load_data([{"question": "Capital?", "answer": answer} for answer in ("Sucre", "Sucre", "La Paz")])
    assert "row 3: the question is repeated with other answers. Such rows: 1." in capsys.readouterr().err
