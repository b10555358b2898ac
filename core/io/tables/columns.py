"""Matching a table's columns to the roles that a reader needs."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Literal

from ...config import Config, Flag
from ...errors import InputError, suggest_names
from ..strings import fold_name


@dataclass(frozen=True)
class Column:
    """A column that a reader requests, identified by its role.

    Attributes:
        role: Its key in each row's values, and its name for `--column`.
        names: The header names that match it, in order of preference. Default: `role`.
        content: `text` is the cell as displayed. `nested` may also be a list. `value` is the stored value as
            text, without a spreadsheet's number format or a Dataset's class names. `raw` is the
            stored value, which is neither converted nor normalized.
    """

    role: str
    names: Sequence[str] = ()
    required: bool = True
    content: Literal["text", "nested", "value", "raw"] = "text"


@dataclass(frozen=True, kw_only=True)
class TableConfig(Config):
    """The options for reading a table: `--column` and `--encoding`."""

    help_group = "Table"

    columns: Annotated[
        Mapping[str, str] | Sequence[str] | str | None,
        Flag("The table's column for a role. Repeat for several.", "ROLE=NAME", name="--column"),
    ] = None
    encoding: Annotated[
        str | None, Flag("The encoding of text tables, such as cp1252. Default: UTF-8 or UTF-16.", "NAME")
    ] = None

    @cached_property
    def column_overrides(self) -> dict[str, str]:
        """Header names by role. An empty name leaves an optional role unfilled."""
        if isinstance(self.columns, Mapping):
            return {role: str(name or "") for role, name in self.columns.items()}
        overrides: dict[str, str] = {}
        for assignment in [self.columns] if isinstance(self.columns, str) else self.columns or []:
            role, separator, name = map(str.strip, assignment.partition("="))
            if not (role and separator):
                raise InputError(f"--column takes ROLE=NAME, as in subject=subj, not {assignment!r}.")
            if overrides.setdefault(role, name) != name:
                raise InputError(f"--column names two columns for {role}: {overrides[role]!r} and {name!r}.")
        return overrides

    @property
    def text_encoding(self) -> str:
        """The validated `encoding` argument of `enumerate_lines`."""
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError as error:
            raise InputError(
                f"--encoding {self.encoding!r} is not a text encoding. Use a name such as cp1252."
            ) from error
        return self.encoding or ""

    @property
    def table_arguments(self) -> dict[str, object]:
        """These options for `format_flags`, and for a result's provenance."""
        assignments = [f"{role}={name}" for role, name in self.column_overrides.items()]
        return {"column": assignments or None, "encoding": self.encoding}


class ColumnMatcher:
    """Finds the requested columns in a header."""

    def __init__(self, columns: Sequence[Column], overrides: Mapping[str, str]) -> None:
        roles = {fold_name(column.role): column.role for column in columns}
        for role in overrides:
            if fold_name(role) not in roles:
                raise InputError(
                    f"--column has no role {role!r} here. The roles: {', '.join(roles.values())}."
                )
        names_by_role = {roles[fold_name(role)]: name for role, name in overrides.items()}
        assigned_keys = set(map(fold_name, names_by_role.values()))
        self.columns = []
        for column in columns:
            if names_by_role.get(column.role):
                column = replace(column, names=[names_by_role[column.role]], required=True)
            elif column.role in names_by_role and not column.required:
                column = replace(column, names=[])
            else:
                names = column.names or [column.role]
                column = replace(
                    column, names=[name for name in names if fold_name(name) not in assigned_keys]
                )
            self.columns.append(column)
        self.required_roles = [column.role for column in self.columns if column.required]
        self._overrides = names_by_role

    def find_indices(self, header: Sequence[str]) -> dict[str, int]:
        """Return the index in `header` of each role that it fills."""
        indices = {fold_name(name): index for index, name in reversed(list(enumerate(header)))}
        return {
            column.role: matches[0]
            for column in self.columns
            if (matches := [indices[key] for key in map(fold_name, column.names) if key in indices])
        }

    def count_required(self, header: Sequence[str]) -> int:
        return len(self.find_indices(header).keys() & self.required_roles)

    def check_unambiguous(self, header: Sequence[str], location: str) -> None:
        keys = list(map(fold_name, header))
        for index in self.find_indices(header).values():
            if keys.count(keys[index]) > 1:
                raise InputError(f"{location}: two columns are named {header[index].strip()!r}. Rename one.")

    def check_complete(self, header: Sequence[str], source: str) -> None:
        indices, names = self.find_indices(header), [name.strip() for name in header if name.strip()]
        for column in self.columns:
            if column.required and column.role not in indices:
                is_default = column.role in column.names or not column.names
                name = column.role if is_default else column.names[0]
                remedy = (
                    "" if column.role in self._overrides else f" Name it with --column {column.role}=NAME."
                )
                raise InputError(
                    f"{source} has no column {name!r}. Its columns: {', '.join(names)[:300] or 'none'}."
                    f"{suggest_names(name, names)}{remedy}"
                )
