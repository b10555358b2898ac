"""The errors that factlab raises deliberately. A command prints the message and exits with status 2."""

import difflib
from collections.abc import Iterable, Iterator


class FactlabError(Exception):
    """The base class of errors that the user can fix. The message gives the remedy."""


class InputError(FactlabError):
    """A file, an option or a name is invalid."""


class ModelError(FactlabError):
    """A model cannot be loaded, or cannot give trustworthy scores."""


class TrainingError(FactlabError):
    """Training cannot continue. Earlier checkpoints are intact."""


class RankError(FactlabError):
    """Another process of a torchrun job has failed. The message gives its rank and the cause."""


class DownloadError(FactlabError):
    """An official file could not be downloaded, or failed validation."""


def suggest_names(name: str, known_names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest of `known_names`, or "" if none is close."""
    names_by_key = {known_name.casefold(): known_name for known_name in known_names}
    closest_keys = difflib.get_close_matches(name.casefold(), names_by_key, n=3, cutoff=0.5)
    if not closest_keys:
        return ""
    return f" Did you mean {' or '.join(names_by_key[key] for key in closest_keys)}?"


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error, truncated for use inside another message."""
    return truncate_words((str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". "))


def truncate_words(text: str, max_length: int = 240) -> str:
    """Return `text`, truncated at the last space within `max_length` characters if it is longer."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length + 1].rpartition(' ')[0]} [...]".lstrip()


def iterate_causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and the exceptions behind it, also those that `raise ... from None` hides."""
    visited_ids: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in visited_ids:
        visited_ids.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__
