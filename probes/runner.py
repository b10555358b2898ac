"""Runs any probe: validation, resuming, timing, provenance, saving and display."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ..core.distributed import get_distributed_context, init_distributed, is_rank_zero
from ..core.logs import get_logger
from ..core.records import Result
from .agreement import check_same_models, check_same_options
from .base import Evaluation, Probe
from .config import MultiModelArguments, SingleModelArguments
from .context import EvaluationContext

logger = get_logger(__name__)


def run_probe(
    probe: Probe[Any, Any], models: MultiModelArguments, on_result: Callable[[Result], None] | None = None
) -> list[Result]:
    """Return each model's results, saved under `probe.config.runs` if that is set.

    The data and all of the models are validated before any is evaluated. Each result's `timing` includes
    the work that the models share. Inside `init_distributed`, all ranks call this and get the same results.
    Rank 0 alone saves them, and passes each to `on_result` as soon as it is saved.
    """
    config, distributed = probe.config, get_distributed_context()
    check_same_options(probe.name, config, distributed)
    sources = probe.resolve_models(models)
    probe.download_data()
    start_time = time.perf_counter()
    data = probe.load_data()
    shared_seconds = time.perf_counter() - start_time

    handles = [
        probe.prepare_model(source, name, is_only_model=len(sources) == 1) for name, source in sources.items()
    ]
    check_same_models(handles, distributed)
    start_time = time.perf_counter()
    data = probe.filter_data(data, handles)
    shared_seconds += time.perf_counter() - start_time

    labels = [handle.label for handle in handles]
    results, resume_caches = [], []
    for handle in handles:
        context = EvaluationContext(probe.name, handle, labels, distributed, config)
        for evaluation in probe.evaluate(data, context):
            seconds = shared_seconds + context.restart_timer()
            if isinstance(evaluation, Result):
                results.append(evaluation)
            else:
                settings = context.complete_settings(evaluation.settings)
                distributed.check_same_values(settings, f"settings of the {evaluation.task} result")
                save = partial(_save_result, probe.name, evaluation, context, seconds)
                results.append(distributed.run_on_rank_zero(save))
            if on_result and distributed.is_rank_zero:
                on_result(results[-1])
            context.restart_timer()
        resume_caches += context.resume_caches
        # A rank with more tasks or seeds would otherwise wait for ranks that have finished.
        distributed.check_same_values({}, "end of a model's results")
    distributed.run_on_rank_zero(partial(probe.write_outputs, results))
    # Deleted last, so that an interruption during a later model does not repeat an earlier one.
    for cache in resume_caches:
        cache.discard()
    return results


def run_single_probe(probe: Probe[Any, Any], model: SingleModelArguments) -> Result:
    """Return the result of a probe that gives exactly one for a model."""
    (result,) = run_probe(probe, model.to_multi_model())
    return result


def run_and_print(probe: Probe[Any, Any], models: MultiModelArguments, *, as_json: bool) -> list[Result]:
    """Run a probe for a command, on all of torchrun's ranks, and print each result once it is saved."""

    def print_json(result: Result) -> None:
        print(result.to_json(), flush=True)

    try:
        with init_distributed(probe.config.device):
            return run_probe(probe, models, print_json if as_json else probe.print_result)
    except KeyboardInterrupt:
        if is_rank_zero():
            logger.info("Interrupted. Run the same command to resume.")
        raise


def _save_result(
    probe_name: str, evaluation: Evaluation, context: EvaluationContext, seconds: float
) -> Result:
    handle = context.handle
    result = Result(
        probe=evaluation.probe_name or probe_name,
        task=evaluation.task,
        run=handle.name,
        partial=list(evaluation.partial),
        settings=context.complete_settings(evaluation.settings),
        provenance={**handle.describe_provenance(), **evaluation.provenance},
        timing={"seconds": round(seconds, 3), "items": len(evaluation.items), **evaluation.timing},
        scores={key: dict(entry) for key, entry in evaluation.scores.items()},
        items=evaluation.items,
    )
    handle.save(result, verbose=context.progress)
    return result
