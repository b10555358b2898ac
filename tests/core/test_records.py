from factlab.core.records import Record


def test_record_html_shows_scores_and_escapes_names():
    record = Record(
        probe="facts",
        task="facts",
        run="<i>run",
        partial=["--limit 2"],
        settings={},
        provenance={},
        timing={},
        scores={"<b>key": {"mrr": 0.125}},
    )
    page = record._repr_html_()
    assert all(text in page for text in ("&lt;i&gt;run", "&lt;b&gt;key", "0.125", "Partial: --limit 2."))
