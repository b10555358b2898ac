"""A tokenizer for corpus text, which neither adds nor recognizes special tokens, truncates or pads."""

from functools import cached_property
from pathlib import Path
from typing import Any

import orjson
lazy from tokenizers import Tokenizer

from ..errors import ModelError
from ..io.hashing import hash_json
from ..models.files import ModelFiles
from ..models.loading import handle_load_errors
from ..models.tokenizer_validation import check_vocabulary


class TextTokenizer:
    """Wraps a `tokenizers.Tokenizer`. It can be rebuilt from its JSON, which a relevance table stores."""

    def __init__(self, description: str, name: str) -> None:
        spec = orjson.loads(description) | {"truncation": None, "padding": None, "post_processor": None}
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        self.name = name
        self.serialized = orjson.dumps(spec).decode()
        self.fingerprint = hash_json(spec)
        self.backend = Tokenizer.from_str(self.serialized)
        self.backend.encode_special_tokens = True
        self.normalizers = _flatten_steps(spec["normalizer"], "normalizers")
        self.pre_tokenizers = _flatten_steps(spec["pre_tokenizer"], "pretokenizers")
        self.added_tokens: list[dict[str, Any]] = spec["added_tokens"]
        self.model = {key: value for key, value in spec["model"].items() if key not in ("vocab", "merges")}

    @classmethod
    def load(cls, source: Any, runs_directory: Path | None = None) -> TextTokenizer:
        """Load from a Hub id, a directory, a run's name, a tokenizer.json file, or a tokenizer in memory."""
        if isinstance(source, TextTokenizer):
            return source
        name = getattr(source, "name_or_path", "") or type(source).__name__
        if isinstance(source, str | Path):
            name, source = str(source), _load_tokenizer(source, runs_directory)
        backend = getattr(source, "backend_tokenizer", source)
        if not hasattr(backend, "to_str"):
            raise ModelError(f"{name} is not built on the tokenizers library, which a corpus needs.")
        return cls(backend.to_str(), name)

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    @cached_property
    def tokens(self) -> list[str]:
        """The tokens by id, with "" for an id that the vocabulary skips."""
        tokens_by_id = {id_: token for token, id_ in self.backend.get_vocab().items()}
        return [tokens_by_id.get(id_, "") for id_ in range(max(tokens_by_id) + 1)]

    @cached_property
    def special_ids(self) -> frozenset[int]:
        unknown_token = self.model.get("unk_token")
        unknown_id = self.backend.token_to_id(unknown_token) if unknown_token else self.model.get("unk_id")
        special_ids = [token["id"] for token in self.added_tokens if token["special"]]
        return frozenset(special_ids if unknown_id is None else [*special_ids, unknown_id])

    def compute_special_fraction(self, counts: Any) -> float:
        """Return the fraction of special tokens, given `counts` by id. In a corpus, these are UNK."""
        return float(counts[list(self.special_ids)].sum() / counts.sum())

    def decode_token(self, token: str) -> str:
        """Return the text of `token`, without its word-start marker."""
        decoder = self.backend.decoder
        return (decoder.decode([token]) if decoder else token).strip()

    def get_continuation_flags(self) -> list[bool]:
        """Return, by id, whether a token continues a word.

        WordPiece marks a word's later pieces. Byte-level and SentencePiece vocabularies mark its first.
        """
        if prefix := self.model.get("continuing_subword_prefix"):
            is_continuation = [token.startswith(prefix) for token in self.tokens]
        elif self.model["type"] == "WordLevel":
            is_continuation = [False] * len(self.tokens)
        else:
            is_continuation = [not token.startswith(self._word_start_marker) for token in self.tokens]
        for token in self.added_tokens:
            is_continuation[token["id"]] = False
        return is_continuation

    @cached_property
    def _word_start_marker(self) -> str:
        for step in [*self.pre_tokenizers, *self.normalizers]:
            if step["type"] == "ByteLevel":
                return "Ġ"
            if step["type"] == "Metaspace":
                return step["replacement"]
            if step["type"] == "Replace" and step["content"] == "▁":
                return "▁"
        raise ModelError(f"{self.name} is not a WordPiece, byte-level or SentencePiece tokenizer.")


def _flatten_steps(component: dict[str, Any] | None, children_key: str) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or pre-tokenizer, with nested sequences flattened."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for child in component[children_key] for step in _flatten_steps(child, children_key)]


def _load_tokenizer(source: str | Path, runs_directory: Path | None) -> Any:
    path = Path(source).expanduser()
    if path.is_file():
        try:
            return Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(
                f"{source} is not a tokenizer.json ({error}). Pass the tokenizer's directory."
            ) from error
    return load_auto_tokenizer(source, runs_directory)


def load_auto_tokenizer(source: str | Path, runs_directory: Path | None) -> Any:
    """Load and validate a transformers tokenizer from a Hub id, a directory or a run's name."""
    path = Path(source).expanduser()
    candidates = [path / "model", path, *([runs_directory / path / "model"] if runs_directory else [])]
    location = str(next((directory for directory in candidates if directory.is_dir()), source))
    files = ModelFiles(location)
    origin = "" if Path(location).is_dir() else " on the Hub (no directory or run has that name)"
    with handle_load_errors(f"Cannot load a tokenizer from {source}{origin}"):
        tokenizer = files.load_tokenizer()
    check_vocabulary(tokenizer, str(source), files.tokenizer_repository.location)
    return tokenizer
