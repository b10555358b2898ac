"""Size limits of files that are held in memory."""

from collections.abc import Callable, Iterable, Iterator

from ..errors import InputError

MAX_FILE_CHARACTERS = 10**9
MAX_FILE_ROWS = 20_000_000


def enforce_limits[Row](
    source: object, rows: Iterable[Row], count_characters: Callable[[Row], int]
) -> Iterator[Row]:
    """Yield `rows`, and raise `InputError` once they exceed a limit. A file may be compressed."""
    character_count = 0
    for row_count, row in enumerate(rows, start=1):
        character_count += count_characters(row)
        if character_count > MAX_FILE_CHARACTERS:
            raise InputError(f"{source} is over {MAX_FILE_CHARACTERS:,} characters long. Pass a subset.")
        if row_count > MAX_FILE_ROWS:
            raise InputError(f"{source} is over {MAX_FILE_ROWS:,} lines long. Pass a subset.")
        yield row
