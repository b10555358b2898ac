"""The runs that a study trains: each arm, with each combination of sweep values and each seed."""

from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, NamedTuple

from ...core.errors import InputError
from ..config import Arm, PretrainConfig
from ..objectives import Objective, create_objective
from .settings import StudySettings


@dataclass(frozen=True)
class PlannedRun:
    """One pretraining run.

    Attributes:
        overrides: The options in which it differs from `[pretrain]`. None unsets an option.
        group_name: Its name without the seed, under which the report pools the seeds.
    """

    arm: Arm
    seed: int
    overrides: dict[str, Any]
    group_name: str
    objective: Objective

    @property
    def name(self) -> str:
        return f"{self.group_name}-s{self.seed}" if self.seed else self.group_name


class StudyRunPlan(NamedTuple):
    """The runs by name, and the group names of the invalid combinations by the reason for skipping them."""

    runs: dict[str, PlannedRun]
    skipped_names: dict[str, list[str]]


def plan_runs(settings: StudySettings) -> StudyRunPlan:
    """Return the runs, ordered by seed, sweep combination and arm. Raise `InputError` if none is valid."""
    plan = StudyRunPlan(runs={}, skipped_names={})
    for seed, overrides, arm in product(settings.seed_values, _expand_sweep(settings), settings.arm_names):
        config = PretrainConfig(**settings.get_options("pretrain") | overrides)
        group_name = "-".join(filter(None, [config.get_run_name(arm), overrides.get("size")]))
        objective = create_objective(config.objective)
        try:
            objective.resolve_masking(arm, config)
            objective.check_architecture(config.architecture)
        except InputError as error:
            skipped_names = plan.skipped_names.setdefault(str(error), [])
            if group_name not in skipped_names:
                skipped_names.append(group_name)
        else:
            run = PlannedRun(arm, seed, overrides, group_name, objective)
            plan.runs[run.name] = run
    if not plan.runs:
        raise InputError(f"The study has no valid run. {next(iter(plan.skipped_names))}")
    return plan


def _expand_sweep(settings: StudySettings) -> list[dict[str, Any]]:
    """Return the overrides for each combination of sweep values."""
    options, sweep = settings.get_options("pretrain"), settings.sweep
    pinned_options = {}
    if "size" in sweep:  # each size has its own recipe, and would train on different tokens
        names = ["batch_size", "cut"] if "steps" in options else ["batch_size", "cut", "epochs"]
        pinned_options = {name: getattr(settings.recipe, name) for name in names}
    return [
        pinned_options | _unset_inapplicable_options(dict(zip(sweep, values, strict=True)), options)
        for values in product(*sweep.values())
    ]


def _unset_inapplicable_options(overrides: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Return `overrides`, with None for the smallest set of options that the objective or scheme rejects."""
    candidate_names = []
    if "objective" in overrides or "masking" in overrides:
        candidate_names += ["phrases", "span_length", "max_span", "noise"]
    if "objective" in overrides:
        candidate_names += [name for name in ("masking", "mask_rate") if name in overrides]
    for unset_count in range(len(candidate_names) + 1):
        for unset_names in combinations(candidate_names, unset_count):
            reduced_overrides: dict[str, Any] = {**overrides, **dict.fromkeys(unset_names)}
            if _has_valid_masking(PretrainConfig(**options | reduced_overrides)):
                return reduced_overrides
    return overrides


def _has_valid_masking(config: PretrainConfig) -> bool:
    try:
        create_objective(config.objective).resolve_masking("uu", config)
    except InputError:
        return False
    return True
