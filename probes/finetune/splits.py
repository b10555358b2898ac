"""A task's training and dev examples, and how they differ from the official splits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ...core.data.subsampling import sample_indices
from ...core.errors import InputError
from ...core.io.hashing import hash_json
from ..data_directory import find_benchmark_directory
from .config import FinetuneConfig

OFFICIAL, SAMPLE = "official", "sample"
SAMPLE_DIRECTORY = Path(__file__).with_name(SAMPLE)
TRAIN = "train"


@dataclass(frozen=True, kw_only=True)
class TaskSplits[Example: tuple]:
    """Examples are hashed as tuples, so the order of their fields is part of every result key."""

    train: list[Example]  # empty if nothing is trained
    dev: dict[str, list[Example]]  # by score key
    row_indices: dict[str, Sequence[int]]  # of the sampled examples in their files
    origin: str  # `OFFICIAL`, `SAMPLE` or an absolute path
    partial_reasons: list[str]
    input_hashes: dict[str, str]  # of each dev split before sampling, for `provenance.inputs`

    @classmethod
    def load(
        cls,
        config: FinetuneConfig,
        official_sizes: Mapping[str, int],
        read_split: Callable[[str], list[Example]],
    ) -> TaskSplits[Example]:
        """Read and sample each split of `official_sizes`, whose keys are `TRAIN` and the score keys."""
        origin = OFFICIAL if config.data is None else str(config.data)
        if origin not in (OFFICIAL, SAMPLE):
            origin = str(Path(origin).expanduser().absolute())
        partial_reasons = ["the model-written sample"] if origin == SAMPLE else []
        splits: dict[str, list[Example]] = {TRAIN: []}
        row_indices, input_hashes = {}, {}
        for key, official_size in official_sizes.items():
            if key == TRAIN and config.eval_only:
                continue
            examples = read_split(key)
            if key != TRAIN:
                input_name = " ".join([origin, key, *config.column_overrides.values()])
                input_hashes[input_name] = hash_json(_to_tuples(examples))[:16]
            limit = (config.train_limit or config.limit) if key == TRAIN else config.limit
            row_indices[key] = sample_indices(len(examples), limit)
            splits[key] = [examples[index] for index in row_indices[key]]
            is_complete = len(examples) == len(splits[key]) == official_size
            if origin != SAMPLE and not is_complete:
                split_name = "training" if key == TRAIN else f"{key} dev"
                partial_reasons.append(
                    f"{len(splits[key]):,} {split_name} rows, where the official set has {official_size:,}"
                )
        return cls(
            train=splits.pop(TRAIN),
            dev=splits,
            row_indices=row_indices,
            origin=origin,
            partial_reasons=partial_reasons,
            input_hashes=input_hashes,
        )

    def with_dev(self, key: str, examples: list[Example], limit: int | None) -> TaskSplits[Example]:
        """Return a copy whose only dev split is a sample of `limit` of `examples`."""
        partial_reasons = [reason for reason in self.partial_reasons if " dev rows," not in reason]
        if limit and limit < len(examples):
            partial_reasons.append(f"{limit:,} of {len(examples):,} rows")
        indices = sample_indices(len(examples), limit)
        return replace(
            self,
            dev={key: [examples[index] for index in indices]},
            row_indices={key: indices},
            partial_reasons=partial_reasons,
            input_hashes={},
        )

    @cached_property
    def hashes(self) -> dict[str, Any]:
        """The settings `train_sha256` and `data_sha256`."""
        return {
            "train_sha256": hash_json(_to_tuples(self.train)) if self.train else None,
            "data_sha256": hash_json({key: _to_tuples(examples) for key, examples in self.dev.items()}),
        }


def _to_tuples(examples: Sequence[tuple]) -> list[tuple]:
    """Return plain tuples, because orjson does not serialize named ones."""
    return list(map(tuple, examples))


def resolve_data_path(data: str | Path, benchmark_name: str, *marker_patterns: str) -> Path:
    """Return the existing file or directory that `--data` names."""
    if data == SAMPLE:
        return SAMPLE_DIRECTORY
    path = find_benchmark_directory(data, benchmark_name, *marker_patterns)
    if not path.exists():
        raise InputError(f"There is no {path}. --data takes the benchmark's directory, or 'sample'.")
    return path


def get_single_match(directory: Path, description: str, matches: list[Path]) -> Path:
    """Return the only element of `matches`, or raise `InputError`."""
    if not matches:
        raise InputError(f"{directory} has no {description}.")
    if len(matches) > 1:
        names = " and ".join(sorted(path.name for path in matches))
        raise InputError(f"{directory} has {names}, and each could be its {description}. Keep only one.")
    return matches[0]


def require_directory_for_training(path: Path, config: FinetuneConfig) -> None:
    if path.is_file() and not config.eval_only:
        raise InputError(
            f"{path} is one file, which is enough only for --eval-only. To train, give the directory with "
            "both splits."
        )
