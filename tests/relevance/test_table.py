from pathlib import Path

import pandas as pd
import pytest

from factlab.core.errors import InputError
from factlab.core.relevance import table as table_module
from factlab.relevance import RelevanceSettings, build_relevance, load_relevance
from support.builders import build_tokenizer, generate_documents


def test_load_relevance_rejects_truncated_foreign_and_newer_files(monkeypatch):
    build_relevance(generate_documents(0), build_tokenizer("cased")).save("table.parquet")
    Path("truncated.parquet").write_bytes(Path("table.parquet").read_bytes()[:-50])
    pd.DataFrame({"a": [1]}).to_parquet("foreign.parquet")
    for name in ("truncated.parquet", "foreign.parquet"):
        with pytest.raises(InputError, match=f"{name} is not a valid relevance table"):
            load_relevance(name)
    monkeypatch.setattr(table_module, "FORMAT", 0)
    with pytest.raises(InputError, match="newer factlab"):
        load_relevance("table.parquet")


def test_settings_repr_is_stable():
    """The key of a cached table hashes it."""
    assert repr(RelevanceSettings()) == (
        "RelevanceSettings(window=10, segment=128, mean_rate=0.19, ceiling=None, rate_range=(0.15, 0.5), "
        "weight_range=(1.0, 5.0), min_count=5)"
    )
