import csv
import io
import re
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from factlab.core.markdown import escape_markdown, format_code
from factlab.reports import build_report
from factlab.reports.formats.latex import escape_latex
from factlab.reports.formats.markdown import render_markdown

NAMES = ["_a|b_", "<script>alert(1)", "=1+1", "[x] $y^$ 100% #&~{"]
WORDS = ["<b>*x*", "\\input{x}", "東京"]


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def special_character_report(make_run):
    for name in NAMES:
        make_run(
            name, training_settings={"corpus": name}, predictions=[WORDS] * 200, prompt="@a [MASK](b) \x1b[2J"
        )
    return build_report(NAMES, published=True)


def assert_text_is_escaped(page):
    assert set(NAMES) <= set(page.texts)
    assert "@a [MASK](b) \\x1b[2J" in page.texts
    assert any(all(word in text for word in WORDS) for text in page.texts)
    assert any(", ".join(f"{name} {name}" for name in NAMES) in text for text in page.texts)


def test_markdown_escapes_names_and_predictions(special_character_report):
    page = ParsedPage(MarkdownIt().enable("table").render(special_character_report.render()))
    assert_text_is_escaped(page)
    assert not {"script", "a", "b", "em"} & {tag for tag, _ in page.tags}


def test_markdown_splits_wide_tables(make_run):
    for name in "abcd":
        make_run(name)
    report = build_report(list("abcd"), tables=[1, 4])
    wide, split = report.render(), render_markdown(report.sections, 80)
    assert (
        max(map(len, re.findall(r"(?m)^\|.*", split))) <= 80 < max(map(len, re.findall(r"(?m)^\|.*", wide)))
    )
    assert sorted(re.findall(r"\d\.\d+", split)) == sorted(re.findall(r"\d\.\d+", wide))


@pytest.mark.slow
def test_html_is_self_contained(special_character_report):
    page = ParsedPage(special_character_report.render("html"))
    assert_text_is_escaped(page)
    assert [tag for tag, _ in page.tags].count("script") == 1
    links = [attributes[key] for _, attributes in page.tags for key in ("src", "href") if key in attributes]
    assert all(link.startswith(("#", "data:image/svg+xml")) for link in links)
    assert [attributes["id"] for tag, attributes in page.tags if tag == "img"] == [
        "plot-scores-1-paper",
        "plot-relations-paper",
        "plot-training",
    ]


def test_csv_is_tidy_and_escapes_formulas(special_character_report):
    rows = list(csv.DictReader(io.StringIO(special_character_report.render("csv"))))
    assert len(rows) == len(special_character_report.scores) + len(special_character_report.costs) + len(
        special_character_report.cases
    )
    assert {"'=1+1", NAMES[0]} < {row["run"] for row in rows}
    assert (rows[-1]["prompt"][:3], rows[-1]["prediction_3"]) == ("'@a", "東京")
    assert [
        float(row["value"]) for row in rows[: len(special_character_report.scores)]
    ] == special_character_report.scores["value"].tolist()
    assert min(float(row["difference"] or 0) for row in rows) < 0


def test_latex_escapes_special_characters():
    assert escape_latex("a_b & 5% --é東") == r"a\_b \& 5\% -{}-é{[}U+6771{]}\allowbreak{}"


@pytest.mark.slow
def test_latex_compiles_with_any_character(special_character_report, pdflatex):
    characters = "\n".join(escape_latex(chr(code)) for code in range(0x2200))
    text = special_character_report.render("latex").replace(r"\end{document}", characters + r"\end{document}")
    Path("report.tex").write_text(text, encoding="utf-8")
    process = subprocess.run([pdflatex, "-interaction=nonstopmode", "report.tex"], capture_output=True)
    assert process.returncode == 0, re.findall(b"(?m)^!.*", process.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plot_format", "signature"), [("pdf", b"%PDF"), ("svg", b"<?xml"), ("png", b"\x89PNG")]
)
def test_compare_saves_plots_and_infers_format_from_suffix(
    special_character_report, report, plot_format, signature
):
    cli_result = report("compare", *NAMES, "--plots=plots", "--plot-format", plot_format, "--out=scores.csv")
    assert Path(f"plots/relations-paper.{plot_format}").read_bytes().startswith(signature)
    assert Path("scores.csv").read_text(encoding="utf-8").startswith("table,probe,")
    assert "These runs differ in more than their arm" in cli_result.stderr


@pytest.mark.parametrize(
    "text", ["a|b", "_a_ b_c", "*a*", "<script>", "[a](b)", "`a`", "a\\|b", "&amp;", "~~a~~"]
)
def test_markdown_escaping_round_trips(text):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    cell = next(
        token for token in parser.parse(f"| {escape_markdown(text)} |\n|-|") if token.type == "inline"
    )
    assert [(child.type, child.content) for child in cell.children] == [("text", text)]
    assert [child.content for child in parser.parseInline(format_code(text))[0].children] == [text]
