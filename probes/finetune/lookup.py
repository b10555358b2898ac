"""Finds a stored result that makes a fine-tuning unnecessary."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...core.errors import InputError
from ...core.logs import get_logger
from ...core.records import Record, Result, load_result
from ..base import Evaluation
from .directory import FinetuneDirectory
from .evaluation import build_evaluation
from .job import FinetuneJob, ResultRequest
from .tasks.squad import SquadTask

logger = get_logger(__name__)


def find_stored_result(
    job: FinetuneJob, request: ResultRequest, directory: FinetuneDirectory, *, verbose: bool
) -> Result | Evaluation | None:
    """Return the run's result for `request`, or a rescored one if only its SQuAD threshold differs.

    With `keep_model`, a result counts only if its model was kept and still exists.
    """
    handle, task = job.handle, job.task
    run, keep_model = handle.run, task.config.keep_model
    if not run or (keep_model and not (directory.is_finished and directory.is_pinned)):
        return None
    # Another model may have claimed the run since validation.
    run.check_ownership(handle.source.saved_path, handle.fingerprint)
    threshold = request.settings.get("threshold")
    needs_rescoring = {
        path: record.settings.get("threshold") != threshold
        for path, record in run.read_records().items()
        if record.task == task.name and _matches_settings(record, request.settings)
        if record.provenance.get("kept_model") or not keep_model
    }
    for path in sorted(needs_rescoring, key=needs_rescoring.__getitem__):
        try:
            result = load_result(path)
        except InputError:  # its items are corrupt, so it has to be computed again
            continue
        if verbose:
            logger.info(f"{task.name} is trained already, with these settings: {path}")
        return _rescore_result(job, request, result) if needs_rescoring[path] else result
    return None


def _matches_settings(record: Record, settings: Mapping[str, Any]) -> bool:
    """Return whether `record` has `settings`, apart from the threshold and a fallback to fp32."""
    precisions = record.settings.get("precision"), record.provenance.get("requested_precision")
    ignored = dict.fromkeys(["threshold", "precision"])
    if "model_sha256" not in record.settings:  # written by version 0.5.0
        ignored["model_sha256"] = None
    return settings["precision"] in precisions and {**record.settings, **ignored} == {**settings, **ignored}


def _rescore_result(job: FinetuneJob, request: ResultRequest, result: Result) -> Evaluation:
    task = job.task
    assert isinstance(task, SquadTask)
    scores = task.rescore(request.evaluation_set.splits, result.items, job.tokenization.max_length)
    request = replace(request, settings=request.settings | {"precision": result.settings["precision"]})
    return build_evaluation(job, request, scores, result.partial, result.provenance, result.timing)
