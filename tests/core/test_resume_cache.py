"""`ResumeCache` with corrupt files and concurrent processes."""

from pathlib import Path

import pandas as pd

from factlab.core.runs import Run


def open_cache():
    return Run(Path("runs"), "one").open_resume_cache("job")


def test_read_returns_none_for_corrupt_shard():
    cache = open_cache()
    cache.write(0, pd.DataFrame({"subject": ["Dante", "Florentine", "Virgil"]}))
    assert len(cache.read(0)) == 3
    (path,) = Path("runs").rglob("0.parquet")
    path.write_bytes(path.read_bytes().replace(b"Florentine", b"Flerentine"))
    assert cache.read(0) is None


def test_write_tolerates_concurrent_discard(monkeypatch):
    cache, other_cache = open_cache(), open_cache()
    with monkeypatch.context() as patch:
        patch.setattr("orjson.dumps", lambda _: other_cache.discard() or b"{}")
        cache.write_state("search", {})
    cache.write_state("search", {"iteration": 2})
    assert cache.read_state("search") == {"iteration": 2}
