"""`--data` is a benchmark's directory, or a directory with a subdirectory for each benchmark."""

from pathlib import Path


def find_benchmark_directory(data: str | Path, name: str, *marker_patterns: str) -> Path:
    """Return `data` if one of the glob `marker_patterns` matches in it, or else its subdirectory `name`.

    Without such a subdirectory, return `data`.
    """
    directory = Path(data).expanduser()
    if any(any(directory.glob(pattern, case_sensitive=False)) for pattern in marker_patterns):
        return directory
    return min(directory.glob(f"{name}/", case_sensitive=False), default=directory)
