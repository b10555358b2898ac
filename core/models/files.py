"""The files of a saved model: where its config, tokenizer, weights and adapter are."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import orjson
lazy from transformers import AutoConfig, AutoTokenizer

from ..errors import ModelError
from ..io.hashing import hash_file, hash_json
from ..io.hub import ModelRepository, describe_hub_failure, is_hub_id
from ..logs import get_logger
from .adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PeftAdapter
from .layout import GENERATOR_DIRECTORY

logger = get_logger(__name__)

# In the order in which transformers looks for them.
_WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_OPTIONAL_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json", "merges.txt")
_VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tokenizer.model",
    "spm.model",
)
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
# These differ between the checkpoints of a run, and no tokenizer reads them.
_TRAINING_FILES = ("training.json", "trainer_state.json", "README.md", ADAPTER_CONFIG, *_WEIGHTS_FILES)
_MAX_TOKENIZER_FILE_BYTES = 2**27


class FileState(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # unlike `modified_ns`, it cannot be restored by `cp -p`

    @classmethod
    def from_stat(cls, stat: os.stat_result) -> FileState:
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def is_overwritten_by(self, later: FileState) -> bool:
        """Return whether the file was written in place, which, unlike a rename, changes its memory maps."""
        return later.inode == self.inode and (later.size, later.modified_ns) != (self.size, self.modified_ns)


class ModelFiles:
    """Fetches a model's files before transformers looks for them, so that a failed request raises."""

    def __init__(self, location: str) -> None:
        self._repository = ModelRepository(location)

    @cached_property
    def adapter(self) -> PeftAdapter | None:
        repository = self._repository
        config_path = repository.fetch_optional_file(ADAPTER_CONFIG, _WEIGHTS_FILES)
        if config_path is None and not repository.has_local_file(*ADAPTER_WEIGHTS):
            return None
        if config_path is None or repository.fetch_file(*ADAPTER_WEIGHTS) is None:
            raise ModelError(
                f"The adapter of {repository.location} is incomplete: it needs both {ADAPTER_CONFIG} and "
                f"{ADAPTER_WEIGHTS[0]}."
            )
        return PeftAdapter.read(config_path)

    @cached_property
    def base(self) -> ModelRepository:
        """The repository with the config and the full weights."""
        if self.adapter is None or self._repository.fetch_file(*_WEIGHTS_FILES):
            return self._repository
        location, base_location = self._repository.location, self.adapter.base_location
        logger.debug(f"{location} holds only an adapter, for the base model {base_location}.")
        if base_location:
            base_files = ModelFiles(str(Path(base_location).expanduser()))
            if self.adapter.base_revision and not base_files._repository.is_local:
                base_files = ModelFiles(f"{base_location}@{self.adapter.base_revision}")
            base = base_files._repository
            with _name_base_model(location, base.location):
                if base.is_local:
                    is_present = base.has_local_file(*_WEIGHTS_FILES)
                else:
                    is_present = is_hub_id(base.location) and bool(base.download_file("config.json"))
                if is_present and base_files.adapter is None:
                    return base
        cause = f"{base_location!r} is missing or has an adapter too" if base_location else "is not named"
        raise ModelError(
            f"{location} holds only an adapter, and its base model {cause}. "
            f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        )

    @cached_property
    def tokenizer_repository(self) -> ModelRepository:
        """The repository with the tokenizer, which is the base model's for an adapter saved without one."""
        if _fetch_tokenizer_files(self._repository) or self.base is self._repository:
            return self._repository
        _fetch_tokenizer_files(self.base)
        return self.base

    def get_commit(self) -> str | None:
        """Return the Hub commit of a model that has been loaded."""
        path = self._repository.fetch_file(ADAPTER_CONFIG if self.adapter else "config.json")
        return path.parent.name if path else None

    def get_base_location(self) -> str | None:
        """Return an adapter's separate base model, as a directory or ID@COMMIT, or None if it has none."""
        if self.base is self._repository:
            return None
        if self.base.is_local:
            return str(Path(self.base.location).absolute())
        return f"{self.base.name_or_path}@{self._fetch_config().parent.name}"

    def fetch_weight_paths(self) -> list[Path]:
        """Return the files with the full weights: one, or all shards."""
        path = self.base.fetch_file(*_WEIGHTS_FILES)
        if path is None or path.suffix != ".json":
            return [path] if path else []
        paths = []
        for name in sorted(set(orjson.loads(path.read_bytes())["weight_map"].values())):
            if (shard_path := self.base.fetch_file(name)) is None:
                raise FileNotFoundError(f"the shard {name} is missing")
            paths.append(shard_path)
        return paths

    def stat_local_files(self) -> dict[Path, FileState]:
        """Return the state of the local weights and configs. Files at a Hub commit cannot change."""
        states = {}
        for repository in {self._repository, self.base}:
            for directory in ("", GENERATOR_DIRECTORY) if repository.is_local else ():
                for path in Path(repository.location, directory).glob("[!.]*"):
                    if path.name.endswith((*_TENSOR_SUFFIXES, "config.json", ".index.json")):
                        with suppress(FileNotFoundError):  # training deletes old checkpoints
                            states[path] = FileState.from_stat(path.stat())
        return states

    def hash_tokenizer_files(self) -> str:
        """Return a hash of the config, and of every local or cached file that the tokenizer may read."""
        repository = self.tokenizer_repository
        main_path = repository.fetch_file("tokenizer_config.json", *_VOCABULARY_FILES)
        directory = main_path.parent if main_path else self._fetch_config().parent
        hashes = {
            path.name: hash_file(path)
            for path in [*directory.iterdir(), *directory.glob("additional_chat_templates/*")]
            if path.is_file()
            and path.suffix not in _TENSOR_SUFFIXES
            and path.name not in _TRAINING_FILES
            and path.stat().st_size <= _MAX_TOKENIZER_FILE_BYTES
        }
        return hash_json([hashes, hash_file(self._fetch_config())])

    def _fetch_config(self) -> Path:
        return self.base.fetch_file("config.json") or Path(self.base.location, "config.json")

    def load_config(self) -> Any:
        if not self.base.is_local:  # transformers would treat a missing config as an empty one
            self.base.download_file("config.json")
        return AutoConfig.from_pretrained(
            self.base.name_or_path, trust_remote_code=False, **self.base.download_options
        )

    def load_tokenizer(self, **options: Any) -> Any:
        repository = self.tokenizer_repository
        return AutoTokenizer.from_pretrained(
            repository.name_or_path, trust_remote_code=False, **repository.download_options, **options
        )

    def load_base_model(self, auto_class: Any, **options: Any) -> Any:
        """Call `auto_class.from_pretrained` on the full weights, without the adapter."""
        self.base.fetch_file(*_WEIGHTS_FILES)
        # transformers cannot disable its adapter loading, which hides the base model's missing weights. So
        # point it at a nonexistent subdirectory. `local_files_only` avoids a redundant request to the Hub.
        adapter_options = {"local_files_only": True} | ({"subfolder": ".no-adapter"} if self.adapter else {})
        return auto_class.from_pretrained(
            self.base.name_or_path,
            trust_remote_code=False,
            weights_only=True,
            adapter_kwargs=adapter_options,
            **self.base.download_options,
            **options,
        )


@contextmanager
def _name_base_model(adapter_location: str, base_location: str) -> Iterator[None]:
    """Attribute a failed Hub request to the base model, which the user did not name."""
    try:
        yield
    except OSError as error:
        if (hub_failure := describe_hub_failure(error)) is None:
            raise
        raise ModelError(
            f"Cannot load {base_location!r}, the base model in the {ADAPTER_CONFIG} of {adapter_location}: "
            f"{hub_failure}"
        ) from error


def _fetch_tokenizer_files(repository: ModelRepository) -> bool:
    """Return whether there is a vocabulary. It is fetched last, so the other files are then cached too."""
    repository.fetch_file("tokenizer_config.json")
    if repository.has_local_file(*_VOCABULARY_FILES):
        return True
    for name in _OPTIONAL_TOKENIZER_FILES:
        repository.fetch_file(name)
    return repository.fetch_file(*_VOCABULARY_FILES) is not None
