"""A corpus source of the form `hf:NAME[@REVISION][:CONFIG[:SPLIT]]`."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import InputError, summarize_error
from ..io.hub import describe_hub_failure, load_hub_dataset
from ..terminal import ProgressCallback
from . import formats
from .formats import DocumentUnit

HUB_PREFIX = "hf:"
_BATCH_ROWS = 512
_COMMIT = re.compile("[0-9a-f]{40}")


class HubDataset:
    """A dataset that is downloaded on first use, so that a resumed run can first set its recorded commit."""

    def __init__(self, source: str, commit: str | None = None) -> None:
        self.location = source
        name, self._config, self._split = [*source.removeprefix(HUB_PREFIX).split(":", 2), "", ""][:3]
        self._is_local = Path(name).is_dir()
        self._name, _, revision = (name, "", "") if self._is_local else name.partition("@")
        self._revision = commit or revision
        if self._is_local:  # a local dataset has no commit to set, so load it now and fail early
            _ = self._rows

    @cached_property
    def _rows(self) -> Any:
        options = {"revision": self._revision} if self._revision else {}
        try:
            rows = load_hub_dataset(self._name, self._config or None, self._split or "train", **options)
        except Exception as error:  # `datasets` raises many types
            cause = describe_hub_failure(error) or f"{summarize_error(error)}."
            raise InputError(f"Cannot load the dataset {self.location}: {cause}") from error
        # Without the Hub, datasets returns the most recent of its cached revisions, whichever was requested.
        if _COMMIT.fullmatch(self._revision) and _get_commit(rows) not in (None, self._revision):
            raise InputError(
                f"Cannot load the dataset {self.location} at commit {self._revision}: the Hub is offline or "
                f"refused the request, and the cache has commit {_get_commit(rows)}. Run again online."
            )
        return rows

    @property
    def commit(self) -> str | None:
        return None if self._is_local else _get_commit(self._rows)

    def with_commit(self, commit: str) -> HubDataset:
        return self if commit == self._revision else HubDataset(self.location, commit)

    @property
    def size(self) -> int:
        return int(self._rows.data.nbytes)

    def read_documents(
        self, column: str, unit: DocumentUnit, on_progress: ProgressCallback, text_version: int
    ) -> Iterator[str]:
        rows, size = self._rows, self.size
        name = formats.find_column(column, rows.column_names, self.location)

        def read_texts() -> Iterator[str]:
            for index, batch in enumerate(rows.select_columns(name).iter(_BATCH_ROWS)):
                for row, value in enumerate(batch[name], start=index * _BATCH_ROWS + 1):
                    yield formats.validate_text(value, column, self.location, "row", row)
                on_progress(size * len(batch[name]) / len(rows))

        return formats.regroup_rows(read_texts(), unit, self.location)

    def compute_hash(self, on_progress: ProgressCallback) -> str:
        on_progress(self.size)
        return f"dataset:{self._rows._fingerprint}"


def _get_commit(rows: Any) -> str | None:
    """Return the commit from the name of the cache directory, which `datasets` also has offline."""
    names = (Path(file["filename"]).parent.name for file in rows.cache_files)
    return next(filter(_COMMIT.fullmatch, names), None)
