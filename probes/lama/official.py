"""The contents, URLs and hashes of the official LAMA release."""

from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import orjson

from ...core.errors import InputError
from ...core.io.downloads import fetch_archive, fetch_file, get_cache_directory
from ...core.io.hashing import hash_json
from ...core.io.text import read_lines, read_words

DATASETS = ("ConceptNet", "Google_RE", "Squad", "TREx")
SENTENCE_DATASETS = ("ConceptNet", "Squad")  # one relation each, with sentences instead of a template

# For each relation: its number of rows, and short hashes of its facts and its template where they are known.
RELEASE: dict[str, dict[str, Any]] = orjson.loads(Path(__file__).with_name("official.json").read_bytes())
LISTED_WITHOUT_DATA = tuple(f"TREx/{name}" for name in ("P54", "P69", "P102", "P166", "P1923"))

GOOGLE_RE_TEMPLATES = {
    "Google_RE/date_of_birth": "[X] (born [Y]).",
    "Google_RE/place_of_birth": "[X] was born in [Y] .",
    "Google_RE/place_of_death": "[X] died in [Y] .",
}

ARCHIVE_URL = "https://dl.fbaipublicfiles.com/LAMA/data.zip"
# For each protocol: its word list, and the hash of the words, which line endings and order do not change.
WORD_LISTS = {
    "lama": (
        "https://dl.fbaipublicfiles.com/LAMA/common_vocab_cased.txt",
        "14196344d724f4169587bc2681c539861774d5086f7ebbfdfd44eade2ed5638f",
    ),
    "paper": (
        "https://raw.githubusercontent.com/NafisSadeq/InforMask/"
        "340480ab58b5d69ab8168ca6971e589be6b5bb95/vocab/vocab_merged.txt",
        "e42434929a26230315f93384bce1d41d4852fb5e4471861af912c6f9ab6f6545",
    ),
}
_WORD_LIST_PREFIX_HASHES = ("cda1f6d768d0", "62b44591531f")  # of their first hundred words


def compute_short_hash(content: Any) -> str:
    return hash_json(content)[:12]


def get_dataset_name(key: str) -> str:
    return key.partition("/")[0]


def get_relative_path(key: str) -> str:
    """Return the path of a relation's file within the data directory."""
    if key in SENTENCE_DATASETS:
        return f"{key}/test.jsonl"
    return f"{key}_test.jsonl" if get_dataset_name(key) == "Google_RE" else f"{key}.jsonl"


def fetch_data() -> Path:
    members = ["relations.jsonl", *map(get_relative_path, RELEASE)]
    return fetch_archive(ARCHIVE_URL, get_cache_directory() / "lama" / "data.zip", "data", members)


def find_word_list(protocol: str, data_directory: Path) -> Path:
    """Return the word list in `data_directory` if there is one, or else download the official one."""
    url, expected_hash = WORD_LISTS[protocol]
    name = PurePosixPath(url).name
    if (data_directory / name).exists():
        _check_not_truncated(data_directory / name, protocol)
        return data_directory / name
    cached_path = get_cache_directory() / "lama" / name
    return fetch_file(url, cached_path, lambda path: hash_json(read_words(path)) == expected_hash)


def _check_not_truncated(path: Path, protocol: str) -> None:
    """Refuse a file that starts as an official list and ends in the middle of a line."""
    prefix_hash = compute_short_hash([word for _, word in islice(read_lines(path), 100)])
    if prefix_hash not in _WORD_LIST_PREFIX_HASHES or path.read_bytes().endswith(b"\n"):
        return
    if not is_official_word_list(protocol, read_words(path)):
        raise InputError(f"{path} is truncated. Delete it, and the official list will be downloaded.")


def is_official_word_list(protocol: str, words: list[str]) -> bool:
    return hash_json(words) == WORD_LISTS[protocol][1]
