"""Reads a table of questions, with the column names and layouts of published datasets."""

import re
import reprlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import orjson

from ...core.errors import InputError
from ...core.io.strings import fold_name
from ...core.io.tables import Column, DataTable, TableConfig, TableSource, read_table
from ...core.io.tables.cells import FORMULA_ERRORS, convert_to_nested
from ...core.logs import get_logger
from ..fewshot import FewshotRow

logger = get_logger(__name__)

MAX_QUESTION_CHARACTERS = 100_000

# From PopQA, TriviaQA, SQuAD, FlashRAG, SimpleQA, TruthfulQA and EntityQuestions.
_QUESTION_NAMES = "question questions question_text query problem prompt input q"
_ANSWER_NAMES = (
    "possible_answers answers.text answers answer golden_answers gold_answers gold_answer "
    "correct_answers correct_answer ground_truth gold targets target reference references output a"
)
_COLUMNS = [
    Column("question", _QUESTION_NAMES.split()),
    Column("answer", _ANSWER_NAMES.split(), content="nested"),
    Column("aliases", ["aliases", "alias", "answer_aliases"], required=False, content="nested"),
    Column("subject", ["subject", "subj", "sub_label"], required=False),
    Column("relation", ["relation", "prop", "predicate_id"], required=False),
    # The answer that an example shows, if it is among the answers.
    Column("preferred", ["obj", "answer.value"], required=False, content="nested"),
]
_VERBATIM_COLUMNS = [
    Column("question", _QUESTION_NAMES.split(), content="raw"),
    Column("answer", ["answer.aliases", *_ANSWER_NAMES.split()], content="raw"),
    *(column for column in _COLUMNS if column.role in ("subject", "relation", "preferred")),
]
_ANSWER_KEYS = ("value", "text", "answer", "label", "name", "aliases")  # of an answer that is a JSON object
_LINE_BREAK = re.compile(r"\s*[\r\n]\s*")
_UNQUOTED_LIST = re.compile(r"\[.*\]")
_CHOICES_HEADER = re.compile(r"(choice|option)(s.*|[a01])")  # after `fold_name`
_CHOICE_LABEL = re.compile(r"\(?[A-Ja-j0-9]\)?")
_INTEGRAL_FLOAT = re.compile(r"-?\d+\.0")


@dataclass(frozen=True, kw_only=True)
class QaQuestion(FewshotRow):
    row: int  # its index among the table's rows
    line: int


@dataclass(frozen=True)
class QuestionTable:
    table: DataTable
    questions: list[QaQuestion]
    skip_counts: Counter[tuple[str, str]]  # by relation and reason


def read_questions(
    source: TableSource, config: TableConfig, *, verbatim: bool, prefers_object: bool = True
) -> QuestionTable:
    """Read each row that has a question and an answer, and count the others.

    Args:
        verbatim: Keep the texts as they are stored. A published protocol does not normalize them: an NQ-open
            answer with a no-break space, for example, does not match one with a space.
        prefers_object: As an example, a row shows its `preferred` answer instead of its first.

    Raises:
        InputError: If the table is malformed, or no row has both.
    """
    columns = _VERBATIM_COLUMNS if verbatim else _COLUMNS
    overrides = {
        "answer" if fold_name(role) == "answers" else role: name
        for role, name in config.column_overrides.items()
    }
    table = read_table(
        source, columns, TableConfig(columns=overrides, encoding=config.encoding), keep_cells=True
    )
    names = {role: name for role, name in table.headers.items() if role in ("question", "answer")}
    if not verbatim and any(fold_name(name).removesuffix("s") != role for role, name in names.items()):
        logger.info(f"{table.name}: the columns are question={names['question']}, answer={names['answer']}.")
    questions, skip_counts, skipped_lines = [], Counter[tuple[str, str]](), []
    for row, (line, values) in enumerate(table.rows):
        try:
            text, answers = _parse_verbatim(values) if verbatim else _parse_row(values, table.headers)
        except ValueError as error:
            raise InputError(f"{table.locate(line)}: {error}.") from error
        if max(map(len, [text, *answers])) > MAX_QUESTION_CHARACTERS:
            raise InputError(
                f"{table.locate(line)}: a cell is over {MAX_QUESTION_CHARACTERS:,} characters. Shorten it."
            )
        if not (text.strip() and answers):
            skip_counts[values["relation"], "empty answer" if text.strip() else "empty question"] += 1
            skipped_lines.append(line)
            continue
        is_preferred = prefers_object and values["preferred"] in answers
        questions.append(
            QaQuestion(
                question=text,
                answers=answers,
                shown_answer=values["preferred"] if is_preferred else answers[0],
                # A column "subject" may instead hold a topic, such as "history".
                subject=values["subject"] if verbatim or _is_mentioned(values["subject"], text) else "",
                group=values["relation"],
                is_templated=verbatim,
                row=row,
                line=line,
            )
        )
    if not questions:
        raise InputError(f"{table.name} has no row with both a question and an answer.")
    if skipped_lines:
        logger.warning(
            f"{table.locate(skipped_lines[0])}: the question or answer is empty. "
            f"Such rows: {len(skipped_lines):,}."
        )
    if not verbatim:
        _check_no_unquoted_lists(table, questions)
        _check_not_multiple_choice(table, questions)
        _warn_of_conflicting_rows(table, questions)
        questions = _restore_integers(questions) if skipped_lines else questions
    return QuestionTable(table, questions, skip_counts)


def _is_mentioned(subject: str, question: str) -> bool:
    return fold_name(subject) in fold_name(question)


def _parse_verbatim(values: dict[str, Any]) -> tuple[str, list[str]]:
    text, answers = values["question"] or "", values["answer"]
    if not isinstance(text, str):
        raise ValueError(f"the question must be text, not {reprlib.repr(text)}")
    if isinstance(answers, str) and answers.startswith("["):
        with suppress(orjson.JSONDecodeError):
            answers = orjson.loads(answers)
    if not (isinstance(answers, list) and all(isinstance(answer, str) for answer in answers)):
        answers = _list_spellings(convert_to_nested(answers))
    return text, [answer for answer in answers if answer.strip()]


def _parse_row(values: dict[str, Any], headers: dict[str, str]) -> tuple[str, list[str]]:
    answers, aliases = (
        _list_spellings(_split_cell(values[role], headers.get(role, ""))) for role in ("answer", "aliases")
    )
    text = "" if values["question"] in FORMULA_ERRORS else values["question"].replace("\r\n", "\n")
    return text, list(dict.fromkeys(answers + aliases)) if answers else []


def _split_cell(cell: Any, header: str) -> Any:
    """Split text at `|`. Without one, a plural `header` allows `;`, as in TruthfulQA's CSV file."""
    if not isinstance(cell, str):
        return cell
    is_plural = fold_name(header).endswith(("answers", "aliases", "targets", "references"))
    return cell.split(";" if is_plural and "|" not in cell else "|")


def _list_spellings(value: Any) -> list[str]:
    if isinstance(value, dict):
        if not value.keys() & _ANSWER_KEYS:
            raise ValueError(
                f"the answer {reprlib.repr(value)} has none of the keys {', '.join(_ANSWER_KEYS)}"
            )
        value = [value[key] for key in _ANSWER_KEYS if key in value]
    if isinstance(value, list):
        return [spelling for item in value for spelling in _list_spellings(item)]
    text = _LINE_BREAK.sub(" ", value).strip()
    return [text] if text and text not in FORMULA_ERRORS else []


def _check_no_unquoted_lists(table: DataTable, questions: list[QaQuestion]) -> None:
    if all(_UNQUOTED_LIST.fullmatch(question.answers[0]) for question in questions):
        for question in questions:
            if "," in question.answers[0]:
                raise InputError(
                    f"{table.locate(question.line)}: {question.answers[0][:60]!r} is a list without quotes, "
                    "so its commas are ambiguous. Write it as JSON, or put | between the answers."
                )


def _check_not_multiple_choice(table: DataTable, questions: list[QaQuestion]) -> None:
    """Raise `InputError` if the answers refer to a column of choices, which no prompt shows."""
    name = next((name for name in table.cells if _CHOICES_HEADER.fullmatch(fold_name(name))), None)
    if name and all(_CHOICE_LABEL.fullmatch(question.answers[0]) for question in questions):
        raise InputError(
            f"{table.locate(questions[0].line)}: the answer {questions[0].answers[0]!r} refers to a choice "
            f"in the column {name!r}, which the model does not see. Replace it with the choice's text, "
            "or remove that column."
        )


def _warn_of_conflicting_rows(table: DataTable, questions: list[QaQuestion]) -> None:
    first_by_text = {question.question: question for question in reversed(questions)}
    lines = [row.line for row in questions if set(row.answers) != set(first_by_text[row.question].answers)]
    if lines:
        logger.warning(
            f"{table.locate(lines[0])}: the question is repeated with other answers. Such rows: "
            f"{len(lines):,}. Each is scored separately; to accept any answer, use one row with | between."
        )


def _restore_integers(questions: list[QaQuestion]) -> list[QaQuestion]:
    """Strip the `.0` that pandas appends to integers, such as years, in a column with an empty cell."""
    if not all(_INTEGRAL_FLOAT.fullmatch(question.answers[0]) for question in questions):
        return questions
    return [
        replace(question, answers=[answer, *question.answers[1:]], shown_answer=answer)
        for question in questions
        for answer in [question.answers[0].removesuffix(".0")]
    ]
