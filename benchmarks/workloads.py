"""The workload of each command, at three sizes. No kernel or batch size was tuned on these models."""

import csv
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from factlab.core.corpus import Corpus

from .measure import measure_command

MASKED_MODEL = "distilbert/distilbert-base-uncased"
CAUSAL_MODEL = "distilbert/distilgpt2"
QA_MODEL = "distilbert/distilbert-base-cased-distilled-squad"
TEXT_TO_TEXT_MODEL = "google-t5/t5-small"
OPTIONS_PER_FACT = 20


@dataclass(frozen=True)
class Workload:
    """`build_arguments` maps a size to arguments and options, for both the command and the function."""

    command: str
    function: str  # its dotted path, relative to `factlab`
    unit: str
    sizes: tuple[int, int]  # small and typical; the third is ten times the typical
    build_arguments: Callable[[int], tuple[list[Any], dict[str, Any]]]
    # The Python keyword of each option that has another name there, or None if the function lacks it.
    keyword_names: dict[str, str | None] = field(default_factory=dict)


class BenchmarkInputs:
    """Creates input files of each size from the real data, and reuses them."""

    def __init__(self, data: Path, directory: Path) -> None:
        self._data, self._directory = data, directory

    def prepare_corpus(self, document_count: int) -> str:
        def write(path: Path) -> None:
            texts = islice(Corpus(self._data / "wikipedia"), document_count)
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")

        return self._get_or_create(f"corpus-{document_count}.jsonl", write)

    def list_sentences(self, count: int) -> list[str]:
        return [f"{subject} was born in [MASK]." for subject, _ in self._read_birthplaces()[:count]]

    def prepare_facts(self, count: int) -> str:
        cities = list(dict.fromkeys(city for _, city in self._read_birthplaces()))[:OPTIONS_PER_FACT]
        rows = zip(dict(self._read_birthplaces()), islice(cycle(cities), count), strict=False)
        return self._prepare_table(f"facts-{count}.csv", ["subject", "object"], list(rows))

    def prepare_reviews(self, count: int) -> str:
        lines = (self._data / "glue/SST-2/train.tsv").read_text(encoding="utf-8").splitlines()[1 : 1 + count]
        return self._prepare_table(
            f"reviews-{count}.csv", ["sentence"], [line.split("\t")[:1] for line in lines]
        )

    def prepare_prompt(self) -> str:
        command = "probe", "autoprompt", "sst2", "--model", MASKED_MODEL, "--data=sample", "--iterations=1"
        return self._get_or_create(
            "prompt.json", lambda path: measure_command(*command, "--out", path, "--runs", self._directory)
        )

    def prepare_relevance(self, document_count: int) -> str:
        command = (
            "relevance",
            "build",
            self.prepare_corpus(document_count),
            "--tokenizer",
            MASKED_MODEL,
            "--mean-rate=0.16",
        )
        return self._get_or_create(
            f"table-{document_count}.parquet", lambda path: measure_command(*command, "--out", path)
        )

    def prepare_runs(self, count: int) -> str:
        """Return a runs directory with `count` copies of one result on 250 rows per relation."""
        command = "probe", "lama", "--model", MASKED_MODEL, "--data", self._data / "lama", "--limit=250"
        original = self._get_or_create(
            "one-run", lambda path: measure_command(*command, "--name=run", "--runs", path)
        )
        return self._get_or_create(
            f"runs-{count}",
            lambda path: [
                shutil.copytree(Path(original, "run"), path / name) for name in list_run_names(count)
            ],
        )

    def _read_birthplaces(self) -> list[tuple[str, str]]:
        lines = (self._data / "lama/Google_RE/place_of_birth_test.jsonl").read_text(encoding="utf-8")
        return [(row["sub_label"], row["obj_label"]) for row in map(json.loads, lines.splitlines())]

    def _prepare_table(self, name: str, header: list[str], rows: Sequence[Sequence[str]]) -> str:
        def write(path: Path) -> None:
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([header, *rows])

        return self._get_or_create(name, write)

    def _get_or_create(self, name: str, create: Callable[[Path], object]) -> str:
        if not (path := self._directory / name).exists():
            create(path)
        return str(path)


def list_run_names(count: int) -> list[str]:
    return [f"run{number}" for number in range(count)]


def list_workloads(data: Path, inputs: BenchmarkInputs) -> list[Workload]:
    def build_options(benchmark: str, model: str = MASKED_MODEL, **options: Any) -> dict[str, Any]:
        return {"model": model, "data": str(data / benchmark), **options}

    corpus_options = {"corpus": inputs.prepare_corpus(200), "tokenizer": MASKED_MODEL}
    return [
        Workload(
            "probe lama",
            "probes.lama.probe_lama",
            "rows per relation",
            (1, 25),
            lambda n: ([], build_options("lama", limit=n)),
        ),
        Workload(
            "probe lama",
            "probes.lama.probe_lama",
            "rows per relation, T5",
            (1, 5),
            lambda n: ([], build_options("lama", TEXT_TO_TEXT_MODEL, limit=n)),
        ),
        Workload(
            "probe fill",
            "probes.fill.probe_fill",
            "sentences",
            (1, 100),
            lambda n: ([inputs.list_sentences(n)], {"model": MASKED_MODEL}),
            {"model": "models"},
        ),
        Workload(
            "probe facts",
            "probes.choice.probe_facts",
            "facts, causal",
            (4, 100),
            lambda n: (
                [inputs.prepare_facts(n)],
                {"model": CAUSAL_MODEL, "template": "[X] was born in [Y]."},
            ),
            {"template": "templates"},
        ),
        Workload(
            "probe bear",
            "probes.choice.probe_bear",
            "facts of P30",
            (1, 15),
            lambda n: ([], build_options("bear", relations="P30", template_index=0, limit=n)),
        ),
        Workload(
            "probe pararel",
            "probes.choice.probe_pararel",
            "facts per relation",
            (1, 2),
            lambda n: ([], build_options("pararel", limit=n)),
        ),
        Workload(
            "probe exposure",
            "probes.exposure.probe_exposure",
            "documents",
            (100, 2000),
            lambda n: ([], build_options("lama", corpus=inputs.prepare_corpus(n))),
        ),
        Workload(
            "probe autoprompt",
            "probes.autoprompt.probe_autoprompt",
            "iterations",
            (1, 2),
            lambda n: (["nli2"], build_options("sick", iterations=n, batches=1, limit=100)),
        ),
        Workload(
            "probe apply",
            "probes.autoprompt.apply_prompt",
            "texts",
            (1, 300),
            lambda n: ([inputs.prepare_prompt(), inputs.prepare_reviews(n)], {"model": MASKED_MODEL}),
        ),
        Workload(
            "probe glue",
            "probes.finetune.probe_glue",
            "rows of CoLA",
            (32, 160),
            lambda n: (["cola"], build_options("glue", limit=n, epochs=1)),
        ),
        Workload(
            "probe squad",
            "probes.finetune.probe_squad",
            "questions",
            (1, 50),
            lambda n: (["v1"], build_options("squad", QA_MODEL, eval_only=True, limit=n)),
        ),
        Workload(
            "relevance build",
            "relevance.build_relevance",
            "documents",
            (100, 2000),
            lambda n: (
                [inputs.prepare_corpus(n)],
                {"tokenizer": MASKED_MODEL, "mean_rate": 0.16, "out": "table.parquet"},
            ),
            {"out": None},
        ),
        Workload(
            "relevance show",
            "relevance.load_relevance",
            "documents",
            (100, 2000),
            lambda n: ([inputs.prepare_relevance(n)], {}),
        ),
        Workload(
            "pretrain tokenizer",
            "trainer.tokenizer.train_tokenizer",
            "documents",
            (100, 2000),
            lambda n: ([inputs.prepare_corpus(n)], {"vocab_size": 30_000, "out": "tokenizer"}),
            {"out": None},
        ),
        Workload(
            "pretrain run",
            "trainer.pretrain",
            "steps",
            (1, 4),
            lambda n: (["vw"], corpus_options | {"size": "mini", "steps": n}),
        ),
        Workload(
            "pretrain preview",
            "trainer.preview",
            "examples",
            (1, 100),
            lambda n: (["vw"], corpus_options | {"examples": n}),
        ),
        Workload(
            "pretrain distil",
            "trainer.distil",
            "steps",
            (1, 2),
            lambda n: (
                ["uu"],
                {"corpus": corpus_options["corpus"], "teacher": MASKED_MODEL, "steps": n, "length": 32},
            ),
        ),
        Workload(
            "pretrain shrink",
            "trainer.shrink",
            "sequences",
            (4, 16),
            lambda n: (
                [],
                {"corpus": corpus_options["corpus"], "from": MASKED_MODEL, "keep_units": 0.5, "sequences": n},
            ),
            {"from": "start_from"},
        ),
        Workload(
            "pretrain multitask",
            "trainer.multitask",
            "steps",
            (2, 8),
            lambda n: (
                [["cola", "mrpc"]],
                {"tokenizer": MASKED_MODEL, "size": "mini", "data": str(data / "glue"), "steps": n},
            ),
        ),
        Workload(
            "report compare",
            "reports.compare",
            "runs",
            (2, 4),
            lambda n: ([list_run_names(n)], {"runs": inputs.prepare_runs(n)}),
        ),
        Workload(
            "report list",
            "reports.list_runs",
            "runs",
            (2, 4),
            lambda n: ([], {"runs": inputs.prepare_runs(n)}),
        ),
    ]
