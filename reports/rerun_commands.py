"""The `probe` commands that give other runs a result comparable to a reference result."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.config import format_flags
from .results import (
    StoredAutoPromptResult,
    StoredFinetuneResult,
    StoredLamaResult,
    StoredRankingResult,
    StoredResult,
)


def build_lama_command(
    reference: StoredLamaResult,
    targets: Sequence[StoredResult],
    runs_directory: Path,
    tilt: str | None = None,
) -> str:
    """Return the command that repeats `reference` for the models of `targets`."""
    provenance = reference.provenance
    options = {
        "data": _omit_official(provenance["data"]),
        "vocab": None if provenance["vocab"] in ("official", "sample") else provenance["vocab"],
        "templates": provenance["templates"],
        "relations": provenance["relations_asked"],
        "limit": reference.settings["limit"],
        "tilt": tilt,
    }
    return _format_command(["lama", "--protocol", reference.task], targets, runs_directory, options)


def build_ranking_command(
    reference: StoredRankingResult, targets: Sequence[StoredResult], runs_directory: Path
) -> str:
    return _format_command(reference.provenance["command"], targets, runs_directory, {})


def build_autoprompt_command(
    reference: StoredAutoPromptResult, targets: Sequence[StoredResult], runs_directory: Path
) -> str:
    settings, provenance = reference.settings, reference.provenance
    options: dict[str, Any] = {
        "data": _omit_official(provenance["data"]),
        "iterations": max(reference.iteration_counts, default=None),
    }
    options |= {
        name: settings.get(name) for name in ("candidates", "batch_size", "batches", "exact", "limit")
    }
    options |= {name: provenance.get(name) for name in ("dev", "test", "label_column", "column", "encoding")}
    if reference.task == "facts":
        options["relations"] = ",".join(settings["lama"]["relations"])
        options["lama_data"] = _omit_official(provenance["lama_data"])
        options["template"] = settings["template"].replace("{subject}", "[X]")
    elif not provenance.get("has_usual_template"):
        options["template"] = settings["template"]
    return _format_command(["autoprompt", reference.task], targets, runs_directory, options)


def build_finetune_command(
    reference: StoredFinetuneResult, targets: Sequence[StoredFinetuneResult], runs_directory: Path
) -> str:
    """Return the command that scores the models of `targets`, in their own mode, on `reference`'s rows."""
    provenance, target_settings = reference.provenance, targets[0].settings
    options: dict[str, Any] = {
        "data": _omit_official(provenance["data"]),
        "limit": provenance.get("limit"),
        "eval_only": target_settings["eval_only"],
        "zero_shot": target_settings.get("form") == "zero-shot",
    }
    if "transfer" in reference.settings:
        options["transfer"] = provenance["transfer"]
    if not target_settings["eval_only"]:
        options["train_limit"] = provenance.get("train_limit")
        options |= provenance["departures"]
    return _format_command([reference.probe, reference.task], targets, runs_directory, options)


def _omit_official(data: str) -> str | None:
    return None if data == "official" else data


def _format_command(
    arguments: Sequence[str], targets: Sequence[StoredResult], runs_directory: Path, options: dict[str, Any]
) -> str:
    models_by_server: dict[tuple[str, ...], list[str]] = {}  # a command has at most one --endpoint
    for run_name, result in {result.run_name: result for result in targets}.items():
        model_arguments = models_by_server.setdefault(_format_server_flags(result), [])
        model_arguments += ["--model", _get_model_argument(result, runs_directory), "--name", run_name]
    prefix = ["probe", *arguments, "--runs", str(runs_directory)]
    return " && ".join(
        shlex.join([*prefix, *model_arguments, *server_flags, *format_flags(options)])
        for server_flags, model_arguments in models_by_server.items()
    )


def _format_server_flags(result: StoredResult) -> tuple[str, ...]:
    if (endpoint := result.model_provenance.get("endpoint")) is None:
        return ()
    return tuple(format_flags({"endpoint": endpoint["url"], "tokenizer": endpoint["tokenizer"]}))


def _get_model_argument(result: StoredResult, runs_directory: Path) -> str:
    # A run that contains its model is referred to by its present path, since it may have been moved.
    run_directory = runs_directory / result.run_name
    if (run_directory / "model").is_dir():
        return str(run_directory)
    provenance = result.model_provenance
    return "MODEL" if provenance["in_memory"] or not provenance["model"] else provenance["model"]
