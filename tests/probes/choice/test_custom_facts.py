import json
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from factlab.core.errors import InputError
from factlab.probes.choice import probe_facts
from factlab.probes.choice.custom_facts import CustomFactsConfig, CustomFactsProbe
from support.builders import build_tiny_decoder, build_tiny_model, fix_logits

TEMPLATE = "[X] is in [Y] ."


def read_relations(data, **options):
    return CustomFactsProbe(CustomFactsConfig(data, **options)).read_benchmark().relations


def build_rows(*rows, columns=("subject", "object", "aliases")):
    return [dict(zip(columns, row, strict=False)) for row in rows]


@pytest.mark.parametrize(
    "row",
    [
        {"sub": "/m/1", "sub_label": "Peru", "obj": "/m/2", "obj_label": "Lima", "obj_aliases": ["Limaq"]},
        {"subj": "Peru", "prop": "capital", "obj": "Lima", "o_aliases": '["Limaq"]', "s_aliases": '["PE"]'},
        {"sub_label": "Peru", "obj_label": [{"rdf": None, "chosen": "Lima", "alternative": ["Limaq"]}]},
        {"SubjectEntity": "Peru", "Relation": "capital", "ObjectEntities": [["Lima", "Limaq"]]},
        {"subject": "Peru", "attribute": "Lima", "relation_id": "P36", "aliases": "['Limaq']"},
        {"requested_rewrite": {"subject": "Peru", "target_true": {"str": "Lima"}}, "alias": "Limaq"},
        {
            "subject": "Q419",
            "subjectLabel": "Peru",
            "object": "Q2868",
            "objectLabel": "Lima",
            "alias": "Limaq",
        },
        {"subject": "Peru", "object": ["Lima"], "aliases": [["Limaq"]]},
    ],
)
def test_published_layouts_are_read(row):
    Path("facts.json").write_text(json.dumps([row], indent=1))
    (relation,) = read_relations("facts.json", templates=TEMPLATE)
    assert (relation.questions[0].subject, relation.spellings) == ("Peru", [["Lima", "Limaq"]])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("{} lies in", "[X] lies in [Y]"), ("In {}:\n", "In [X]:\n[Y]"), ("[Y] has {}.", "[Y] has [X].")],
)
def test_braces_are_the_subject_slot(text, expected):
    (relation,) = read_relations(build_rows(("a", "b")), templates=text)
    assert relation.questions[0].templates[0].text == expected


def test_line_break_in_a_cell_is_a_space():
    book = openpyxl.Workbook()
    for row in (["subject", "object"], ["Elvis\nPresley", "Tupelo,\nMississippi"]):
        book.active.append(row)
    book.save("facts.xlsx")
    (question,) = read_relations("facts.xlsx", templates=TEMPLATE)[0].questions
    assert (question.subject, question.answers) == ("Elvis Presley", ("Tupelo, Mississippi",))


@pytest.mark.parametrize("column", ["predicate", "event"])
def test_ignored_column_that_separates_a_subject_is_refused(column):
    facts = [("Bach", "Eisenach", "birth"), ("Bach", "Leipzig", "death"), ("Liszt", "Raiding", "birth")]
    rows = build_rows(*facts, columns=("subject", "object", column))
    with pytest.raises(InputError, match=f"row 2: the column '{column}' separates the rows of 'Bach'"):
        read_relations(rows, templates=TEMPLATE)
    for name, expected in [(column, ["birth", "death"]), ("", ["all"])]:
        relations = read_relations(rows, templates=TEMPLATE, columns={"relation": name})
        assert [relation.name for relation in relations] == expected


def test_ids_and_attributes_of_answers_do_not_separate_a_subject():
    facts = [("Canada", "English", 1, "en"), ("Canada", "French", 2, "fr"), ("Mali", "French", 3, "fr")]
    (relation,) = read_relations(
        build_rows(*facts, columns=("subject", "object", "id", "code")), templates=TEMPLATE
    )
    assert relation.questions[0].answers == ("English", "French")


@pytest.mark.parametrize("alias", ["[]", "-", "Rome", ["none", "Rome"]])
@pytest.mark.slow
def test_alias_that_options_share_changes_no_rank(alias):
    facts = [
        (f"thing {number}", name) for number, name in enumerate(["Ouagadougou", "Antananarivo", "Ngerulmud"])
    ]
    model, tokenizer = build_tiny_decoder("gpt2")
    expected, actual = (
        probe_facts(
            build_rows(*((*fact, value) for fact in facts)), model, tokenizer, templates=TEMPLATE
        ).items
        for value in ("", alias)
    )
    assert actual[["rank", "score"]].equals(expected[["rank", "score"]])


def test_alias_counts_for_its_only_option_and_mutual_aliases_merge():
    model, tokenizer = fix_logits(*build_tiny_model(), {"Paris": 3, "Rome": 2, "Oslo": 1})
    rows = build_rows(("a", "Cairo", "Paris"), ("b", "Rome", "Oslo"), ("c", "Oslo", "Rome"), ("d", "Lima"))
    items = probe_facts(rows, model, tokenizer, templates=TEMPLATE, scoring="masks").items
    assert (items["rank"].tolist(), set(items["options"])) == ([1, 2, 2, 3], {3})


def test_options_with_the_same_tokens_are_one_option(capsys):
    names = ["Paris", "PARIS", "Rome", "rome", "Oslo"]
    mixed, uniform = (
        pd.DataFrame({"subject": list("abcde"), "object": objects})
        for objects in (names, map(str.title, names))
    )
    actual, expected = (
        probe_facts(table, *build_tiny_model("distilbert"), templates=TEMPLATE) for table in (mixed, uniform)
    )
    assert actual.scores == expected.scores
    assert "two options" not in capsys.readouterr().err
    assert set(probe_facts(mixed, *build_tiny_model(), templates=TEMPLATE).items["options"]) == {5}
    assert "'Paris' and 'PARIS' are two options" in capsys.readouterr().err


def test_limit_is_a_nested_sample_for_every_model():
    rows = build_rows(*((f"thing {number}", "Rome" if number < 30 else "Oslo") for number in range(60)))
    small, large, other_model = (
        probe_facts(rows, *model, templates=TEMPLATE, limit=limit, scoring="masks").items
        for model, limit in [
            (build_tiny_model(), 8),
            (build_tiny_model(), 20),
            (build_tiny_model("roberta"), 8),
        ]
    )
    assert (len(small), set(small["answers"].str[0])) == (8, {"Rome", "Oslo"})
    assert set(other_model["row"]) == set(small["row"]) < set(large["row"])


def test_command_takes_columns_and_encoding(probe, bert_directory):
    Path("facts.csv").write_bytes("land;stadt\nÖsterreich;Wien\nPeru;Lima\n".encode("cp1252"))
    options = [
        "--column=subject=land",
        "--column",
        "object=stadt",
        "--encoding=cp1252",
        "--template",
        TEMPLATE,
    ]
    record = json.loads(probe("facts", "facts.csv", "--model", bert_directory, *options, "--json").stdout)
    assert record["scores"]["facts"]["n"] == 2
    repeated = probe(*record["provenance"]["command"], "--model", bert_directory, "--json")
    assert json.loads(repeated.stdout)["settings"] == record["settings"]


def list_answers(data, **options):
    relations = read_relations(data, templates=TEMPLATE, **options)
    return [(question.subject, question.answers) for relation in relations for question in relation.questions]


@pytest.mark.parametrize(
    "columns", [("subj_id", "subj", "obj"), ("item", "itemLabel", "valueLabel")], ids=["popqa", "wikidata"]
)
def test_subject_ids_separate_homonyms(columns):
    rows = [("Q1", "Perth", "Australia"), ("Q2", "Perth", "Scotland"), ("Q2", "Perth", "Britain")]
    assert list_answers(build_rows(*rows, columns=columns)) == [
        ("Perth", ("Australia",)),
        ("Perth", ("Scotland", "Britain")),
    ]


def test_accepted_answers_count_without_adding_options():
    rows = [("Poe", "editor", '["editor", "poet", "critic"]'), ("Keats", "poet", '["poet"]')]
    (relation,) = read_relations(
        build_rows(*rows, columns=("subj", "obj", "possible_answers")), templates=TEMPLATE
    )
    assert relation.options == ["editor", "poet"]
    assert [question.answers for question in relation.questions] == [("editor", "poet"), ("poet",)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("subject,value\nPeru,http://example.org/entity/Q1\nChad,http://example.org/entity/Q2", "holds URIs"),
        ('subject,object\nChad,"[French, Arabic]"\nPeru,[Spanish]', "line 2.*without quotes"),
        ("subject,object,notes\nPeru,Lima,old\nCongo, East,Goma\nChad,Sarh,new", "line 3"),
        (
            "subject,question,object\nBach,Born where?,Eisenach\nBach,Died where?,Leipzig",
            "'question' separates",
        ),
        (
            "subject,relation,year,object\nA,seat,1900,Bonn\nA,seat,2000,Ulm\nB,seat,1900,Pau\nB,seat,2000,Dax",
            "'year' separates",
        ),
    ],
)
def test_ambiguous_table_is_refused(content, message):
    Path("facts.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        list_answers("facts.csv")


@pytest.mark.parametrize(
    "content",
    [
        "subject,object\nBach,1685.0\nHomer,\nKant,1724.0",
        "| subject | object |\n|---|--:|\n| Bach | 1685 |\n| Kant | 1724 |",
    ],
    ids=["pandas", "markdown"],
)
def test_exported_table_equals_clean_table(content):
    Path("facts.txt").write_text(content)
    assert list_answers("facts.txt") == [("Bach", ("1685",)), ("Kant", ("1724",))]


def test_dataframe_cells_keep_their_text():
    numbers = pd.DataFrame({"subject": ["a", "b"], "object": pd.Series([3.1, None], dtype="float32")})
    lists = pd.DataFrame({"subject": ["a"], "object": [["x", pd.NA]]})
    assert list_answers(numbers) + list_answers(lists) == [("a", ("3.1",)), ("a", ("x",))]


@pytest.mark.parametrize("heading", ["country", "obj_label"])
def test_options_heading_is_not_an_option(heading):
    Path("options.txt").write_text(f"{heading}\nPeru\nChad\n")
    (relation,) = read_relations(build_rows(("Lima", "Peru")), templates=TEMPLATE, options="options.txt")
    assert relation.options == ["Peru", "Chad"]


def test_options_file_from_spreadsheet_is_cleaned(capsys):
    rows = build_rows(("Dante", "Rome"))
    Path("options.csv").write_text('Answer,\nRome,\n"Washington, D.C.",\n,\n\ufeffOslo\n', encoding="utf-8")
    assert read_relations(rows, templates=TEMPLATE, options="options.csv")[0].options == [
        "Rome",
        "Washington, D.C.",
        "Oslo",
    ]
    assert "is read as a heading" in capsys.readouterr().err
    Path("options.csv").write_text("Rome\tQ220\nOslo\tQ585\n")
    with pytest.raises(InputError, match=r"line 1: .* is not one option"):
        read_relations(rows, templates=TEMPLATE, options="options.csv")[0]


def test_formula_error_is_not_an_answer():
    Path("facts.csv").write_text("subject,object\na,Rome\nb,#N/A\nc,rome\nd,N/A\n")
    (relation,) = read_relations("facts.csv", templates="[X] [Y]")
    assert (relation.options, relation.skip_counts.total()) == (["Rome", "rome", "N/A"], 1)
