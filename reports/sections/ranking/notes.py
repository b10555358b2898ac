"""The notes under a table of ranking or question-answering results."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ....core.markdown import escape_markdown, format_code
from ...descriptions import describe_differences, format_names, format_reasons
from ...document import PARTIAL_SYMBOL
from ...rerun_commands import build_ranking_command
from ...results import StoredQaResult, StoredRankingResult
from .item_index import ItemIndex
from .paired_items import PairedItems
from .selection import RankingCandidates, RankingSelection, parse_command


def describe_scores(items: PairedItems, fact_count: int) -> Iterator[str]:
    """Yield the size, the baselines, and whatever differs between the runs or makes them partial."""
    results = items.results
    qa_results = [result for result in results if isinstance(result, StoredQaResult)]
    if qa_results:
        yield from _describe_questions(items, qa_results, fact_count)
        yield from _describe_answering(qa_results)
    else:
        yield from _describe_facts(items, fact_count)
        yield from _describe_scoring(results)
    reasons = [reason for result in results for reason in result.partial]
    if items.is_narrowed:
        reasons.append(f"only the {results[0].item_noun} that the runs share")
    if reasons:
        yield f"{PARTIAL_SYMBOL} Partial: {format_reasons(reasons)}."


def _describe_facts(items: PairedItems, fact_count: int) -> Iterator[str]:
    provenance, metrics = items.results[0].provenance, ["chance", "majority"]
    yield f"Facts: {fact_count:,}. Scores are means over {provenance['mean_over']}."
    if all(metric in provenance["measures"] for metric in metrics):
        baselines = items.average_templates(items.read_metrics(metrics, items.results[:1]))
        if provenance["mean_over"] == "relations":
            baselines = baselines.groupby("relation").mean()
        chance, majority = baselines.mean()
        yield f"Chance gives {chance:.3f}, and the most frequent answer {majority:.3f}."


def _describe_scoring(results: Sequence[StoredRankingResult]) -> Iterator[str]:
    for result in results:
        unknown_count = sum(entry.get("unknown", 0) for key, entry in result.scores.items() if "/" not in key)
        if unknown_count:
            label = escape_markdown(result.label)
            yield f"**The tokenizer of {label} cannot encode {unknown_count:,} answers.**"
    if differences := describe_differences({result.label: result.method for result in results}):
        yield f"The runs differ in {differences}."
    settings = results[0].settings
    if "num_fewshot" in settings:
        yield f"Few-shot examples in each prompt: {settings['num_fewshot']:,}, the same for every run."
    if "chat_template" in settings:
        yield "Each model is prompted with its own chat template."


def _describe_questions(
    items: PairedItems, results: Sequence[StoredQaResult], question_count: int
) -> Iterator[str]:
    # A ranked answer is matched by another rule, which also changes the baselines.
    reference = max(results, key=lambda result: result.is_generated)
    yield f"Questions: {question_count:,}. Protocol: {escape_markdown(reference.settings['protocol'])}."
    echo, majority = items.read_metrics(["echo", "majority"], [reference]).mean(0)
    yield f"Baselines: echoing the question gives {echo:.3f}, and the most frequent answer {majority:.3f}."
    if departures := [text for result in results for text in result.provenance["protocol_departures"]]:
        yield f"Departures from the protocol: {format_reasons(departures)}."


def _describe_answering(results: Sequence[StoredQaResult]) -> Iterator[str]:
    if ranking_names := [result.label for result in results if not result.is_generated]:
        yield (
            f"**{format_names(ranking_names)}: a masked model ranks the relation's answers,** which is an "
            "easier task than generating one."
        )
    if not (results := [result for result in results if result.is_generated]):
        return
    prompting = {
        result.label: {key: value for key, value in result.method.items() if key != "chat_template"}
        for result in results
    }
    if differences := describe_differences(prompting):
        yield f"**The runs were prompted differently, which also affects their differences:** {differences}."
    else:
        yield f"Few-shot examples in each prompt: {results[0].settings['num_fewshot']:,}."
    chat_names = [result.label for result in results if result.settings["chat_template"]]
    plain_names = [result.label for result in results if not result.settings["chat_template"]]
    if chat_names and plain_names:
        yield (
            f"**The prompts differ in the chat template:** used for {format_names(chat_names)}, and not for "
            f"{format_names(plain_names)}. `--no-chat-template` gives every model the same text."
        )
    elif chat_names:
        yield "Each model is prompted with its own chat template."


def describe_selection(
    selection: RankingSelection, candidates: RankingCandidates, index: ItemIndex, runs_directory: Path
) -> Iterator[str]:
    if templates := parse_command(selection.anchor).get("--template"):
        yield f"Templates: {', '.join(map(format_code, templates))}."
    excluded_names = sorted(run.run_name for run in candidates if run not in selection.results)
    if excluded_names or index.is_narrowed(selection.results.values()):
        reference = max(selection.results.values(), key=index.count_items)
        targets = [results[0] for results in candidates.values()]
        command = build_ranking_command(reference, targets, runs_directory)
        subject = format_names(excluded_names) or "Some runs"
        is_qa = isinstance(reference, StoredQaResult)
        causes = "questions or prompts" if is_qa else "facts, templates or options"
        yield f"**{subject} had other {causes}.** To compare all: {format_code(command)}"
