"""The rows of a report: the requested runs, each pooled with its other seeds, and the controls."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import InputError
from ..core.markdown import escape_markdown
from ..core.runs import Run
from ..core.training.state import PAPER_MASKING_SETTINGS
from .config import MAX_PAIRED_RUNS, MAX_RUNS, ReportConfig
from .descriptions import describe_differences, format_names
from .results import (
    TILT_SUFFIX,
    StoredLamaResult,
    StoredResult,
    StoredRun,
    add_tilt_suffix,
    find_runs,
    split_seed_suffix,
)

_RATE_CONTROL = "uu19"
_PRIOR_CONTROL = "uu+tilt"
_VARIABLE_RATE_ARMS = ("vu", "vw")
_TREATED_ARMS = ("uw", *_VARIABLE_RATE_ARMS)


class GroupPair(NamedTuple):
    name: str
    baseline_name: str


@dataclass(frozen=True)
class RunGroup:
    """One row of a report: runs that differ only in their seed."""

    name: str
    runs: list[StoredRun] = field(repr=False)
    is_tilted: bool = False
    is_requested: bool = True  # False for an automatic control, which never narrows the compared items

    @property
    def label(self) -> str:
        return f"{self.name} (unfinished)" if all(run.incomplete_reason for run in self.runs) else self.name

    @property
    def arm(self) -> str:
        return self.runs[0].training_settings.get("arm", self.runs[0].family)

    @property
    def masking_settings(self) -> dict[str, Any]:
        """The objective and the masking. They are the paper's for a model that factlab did not train."""
        settings = self.runs[0].training_settings
        return {name: settings.get(name, default) for name, default in PAPER_MASKING_SETTINGS.items()}

    def get_results[ResultT: StoredResult](self, result_class: type[ResultT]) -> list[ResultT]:
        results = (result for run in self.runs for result in run.get_results(result_class))
        return [result for result in results if result.is_tilted == self.is_tilted]

    def with_tilt(self) -> RunGroup:
        return replace(self, name=add_tilt_suffix(self.name), is_tilted=True)


class RunGroups:
    """The groups of a report in row order, and `notes` on how they were formed and trained."""

    def __init__(self, names: Sequence[str], config: ReportConfig) -> None:
        if not 1 <= len(names) <= MAX_RUNS:
            raise InputError(f"A report takes from 1 to {MAX_RUNS} runs, not {len(names):,}.")
        if config.pairs and len(names) > MAX_PAIRED_RUNS:
            raise InputError(f"--pairs takes {MAX_PAIRED_RUNS} runs at most, not {len(names):,}.")
        resolver = _GroupResolver(config)
        self.requested = resolver.resolve_names(names)
        controls = resolver.find_controls(self.requested) if config.controls else []
        self._groups = self.requested + controls
        self.untilted = [group for group in self._groups if not group.is_tilted]
        self.runs = list({run.name: run for group in self._groups for run in group.runs}.values())
        notes = [*resolver.notes, *_describe_run_problems(self.runs), *_describe_training(self._groups)]
        self.notes = list(dict.fromkeys(notes))

    def __iter__(self) -> Iterator[RunGroup]:
        return iter(self._groups)

    @property
    def baseline(self) -> RunGroup:
        return self._groups[0]

    @property
    def control_pairs(self) -> list[GroupPair]:
        """Each treated arm against tilted uu, and each variable-rate arm against uu19."""
        controls = [group for group in self._groups[1:] if group.is_tilted or group.arm == _RATE_CONTROL]
        return [
            GroupPair(group.name, control.name)
            for group in self._groups[1:]
            for control in controls
            if _is_control_for(control, group)
        ]

    @property
    def additional_pairs(self) -> list[GroupPair]:
        """Each requested group against each earlier one, without the baseline and the control pairs."""
        control_pairs = set(map(frozenset, self.control_pairs))
        names = [group.name for group in self.requested[1:]]
        pairs = (GroupPair(later, earlier) for earlier, later in combinations(names, 2))
        return [pair for pair in pairs if frozenset(pair) not in control_pairs]


def _is_control_for(control: RunGroup, group: RunGroup) -> bool:
    if control.is_tilted:
        has_matching_arms = control.arm == "uu" and group.arm in _TREATED_ARMS
    else:
        has_matching_arms = control.arm == _RATE_CONTROL and group.arm in _VARIABLE_RATE_ARMS
    return has_matching_arms and not group.is_tilted and group.masking_settings == control.masking_settings


class _GroupResolver:
    """Turns names into groups, and collects `notes` on the pooling of seeds."""

    def __init__(self, config: ReportConfig) -> None:
        self.notes: list[str] = []
        self._config = config
        self._runs: dict[str, StoredRun] = {}
        self._runs_by_family: dict[str, list[StoredRun]] = {}
        for run in find_runs(config.runs_directory):
            self._add_run(run)

    def resolve_names(self, raw_names: Sequence[str]) -> list[RunGroup]:
        resolved_names = [self._resolve_name(raw_name) for raw_name in raw_names]
        names_by_family = defaultdict(set)
        for name, _ in resolved_names:
            names_by_family[split_seed_suffix(name)[0]].add(name)
        groups: list[RunGroup] = []
        for (name, is_tilted), raw_name in zip(resolved_names, raw_names, strict=True):
            family_names = names_by_family[split_seed_suffix(name)[0]]
            group = self._build_group(name, family_names)
            if is_tilted:
                group = group.with_tilt()
                if not group.get_results(StoredLamaResult):
                    raise InputError(f"{name} has no tilted result. Create one with probe lama --tilt.")
            if all(group.name != other.name for other in groups):
                groups.append(group)
            elif len(family_names) == 1 and raw_names.count(raw_name) > 1:  # a run against itself
                groups.append(replace(group, name=f"{group.name} ({len(groups) + 1})"))
        return groups

    def find_controls(self, groups: Sequence[RunGroup]) -> list[RunGroup]:
        """Return the tilted results of `groups`, and the controls for their variable-rate arms."""
        has_variable_rate = any(
            group.arm in _VARIABLE_RATE_ARMS and group.masking_settings == PAPER_MASKING_SETTINGS
            for group in groups
        )
        candidates = [group.with_tilt() for group in groups if not group.is_tilted]
        if has_variable_rate and _PRIOR_CONTROL in self._runs:
            candidates.append(RunGroup(_PRIOR_CONTROL, [self._runs[_PRIOR_CONTROL]], is_tilted=True))
        candidates = [group for group in candidates if group.get_results(StoredLamaResult)]
        if has_variable_rate and all(group.arm != _RATE_CONTROL for group in groups):
            if self._config.pool and _RATE_CONTROL in self._runs_by_family:
                candidates.append(self._pool_seeds(_RATE_CONTROL))
            elif _RATE_CONTROL in self._runs:
                candidates.append(RunGroup(_RATE_CONTROL, [self._runs[_RATE_CONTROL]]))
        used_names = {group.name for group in groups}
        controls = []
        for candidate in candidates:
            if candidate.name not in used_names:
                used_names.add(candidate.name)
                controls.append(replace(candidate, is_requested=False))
        return controls

    def _add_run(self, run: StoredRun) -> None:
        self._runs[run.name] = run
        self._runs_by_family.setdefault(run.family, []).append(run)

    def _resolve_name(self, raw_name: str) -> tuple[str, bool]:
        """Return the name of a run or of a family of seeds, and whether its tilted results are meant."""
        base_name = Path(raw_name).name
        untilted_name = base_name.removesuffix(TILT_SUFFIX)
        families = self._runs_by_family if self._config.pool else {}
        if raw_name in families and raw_name not in self._runs:
            return raw_name, False
        has_untilted_run = untilted_name in self._runs or untilted_name in families
        if raw_name.endswith(TILT_SUFFIX) and base_name not in self._runs and has_untilted_run:
            return untilted_name, True
        location = Run.find(self._config.runs_directory, raw_name)
        if location.name not in self._runs:  # an empty directory
            self._add_run(StoredRun(location))
        run = self._runs[location.name]
        # A model that factlab trained has no Hub id, so a name with a slash must be its path.
        if run.training_state and base_name != raw_name and not Path(raw_name).exists():
            raise InputError(f"There is no run at {raw_name}. Pass its name, and its directory to --runs.")
        has_only_tilts = bool(run.all_results) and all(result.is_tilted for result in run.all_results)
        return run.name, has_only_tilts and not run.training_state

    def _build_group(self, name: str, family_names: set[str]) -> RunGroup:
        """Return the pool that contains `name`, or else a group of its run alone.

        `family_names` are the requested names in the family of `name`.
        """
        family, _ = split_seed_suffix(name)
        # External models, such as ckpt-s1000 and ckpt-s2000, need not be seeds.
        is_seed = family in family_names or (len(family_names) > 1 and self._runs[name].training_settings)
        if self._config.pool and is_seed:
            group = self._pool_seeds(family)
            if name == family or any(run.name == name for run in group.runs):
                return group
        return RunGroup(name, [self._runs[name]])

    def _pool_seeds(self, family: str) -> RunGroup:
        first, *others = sorted(self._runs_by_family[family], key=lambda run: bool(run.incomplete_reason))
        pool = [first]
        for run in others:
            if reason := _find_pooling_conflict(run, pool):
                run_name, first_name = escape_markdown(run.name), escape_markdown(first.name)
                self.notes.append(f"**{run_name} is not pooled with {first_name}:** {reason}.")
            else:
                pool.append(run)
        if len(pool) > 1 and not first.training_settings:
            names = format_names(run.name for run in pool)
            self.notes.append(
                f"**{names} are pooled as seeds by their names alone;** --no-pool separates them."
            )
        return RunGroup(family, pool)


def _find_pooling_conflict(run: StoredRun, pool: Sequence[StoredRun]) -> str | None:
    """Return why `run` is not another seed of `pool`, or None if it is one."""
    if run.incomplete_reason:
        return f"it is unfinished ({run.incomplete_reason})"
    if bool(run.training_settings) != bool(pool[0].training_settings):
        return "only one of them was trained by factlab"
    ignored = {"seed": None, "precision": None}
    settings = {member.name: member.training_settings | ignored for member in (pool[0], run)}
    if differences := describe_differences(settings):
        return f"they differ in {differences}"
    has_same_seed = any(member.seed == run.seed for member in pool)
    if has_same_seed or _collect_fingerprints([run]) & _collect_fingerprints(pool):
        return "it repeats a model or a seed"
    return None


def _collect_fingerprints(runs: Sequence[StoredRun]) -> set[str]:
    return {result.model_provenance["fingerprint"] for run in runs for result in run.all_results}


def _describe_run_problems(runs: Sequence[StoredRun]) -> Iterator[str]:
    for run in runs:
        if run.outdated_results:
            yield (
                f"Results of {escape_markdown(run.name)} that are left out because their input has changed: "
                f"{len(run.outdated_results):,}."
            )
    for run in runs:
        if run.incomplete_reason:
            yield f"**{escape_markdown(run.name)} is unfinished:** {run.incomplete_reason}."


def _describe_training(groups: Sequence[RunGroup]) -> Iterator[str]:
    """Yield notes on the training settings in which the groups differ."""
    masking_settings, other_settings = {}, {}
    for group in groups:
        if not group.runs[0].training_settings:
            continue
        name = group.name.removesuffix(TILT_SUFFIX)
        masking_settings[name] = group.masking_settings
        settings = {
            key: value
            for key, value in group.runs[0].training_settings.items()
            if key not in ("arm", "seed", *PAPER_MASKING_SETTINGS)
        }
        if not settings.get("relevance"):  # uu has no relevance table
            settings.pop("relevance", None)
        settings["seed"] = " and ".join(str(run.training_settings.get("seed")) for run in group.runs)
        other_settings[name] = settings
    has_different_masking = bool(describe_differences(masking_settings))
    if has_different_masking:
        yield f"The runs differ in how they were trained. {_describe_masking(masking_settings)}"
    if differences := describe_differences(other_settings):
        intended = "arm and method" if has_different_masking else "arm"
        yield f"**These runs differ in more than their {intended}:** {differences}."


def _describe_masking(settings_by_name: Mapping[str, Mapping[str, Any]]) -> str:
    names_by_description: dict[str, list[str]] = {}
    for name, settings in settings_by_name.items():
        description = ", ".join(
            f"{key.replace('_', '-')} {value}" for key, value in settings.items() if value
        )
        names_by_description.setdefault(description, []).append(name)
    return escape_markdown(
        " ".join(f"{', '.join(names)}: {description}." for description, names in names_by_description.items())
    )
