import numpy as np
import pytest
import torch

from factlab.probes.lama import probe_lama
from factlab.relevance import build_relevance
from support.builders import build_tiny_model, generate_documents


@pytest.mark.parametrize("protocol", ["lama", "paper"])
@pytest.mark.parametrize("family", ["bert", "roberta", "ernie"])
@pytest.mark.slow
def test_tilt_equals_output_bias_shift(family, protocol):
    model, tokenizer = build_tiny_model(family)
    table = build_relevance(generate_documents(0), tokenizer, ceiling=10, progress=False)
    factors = np.random.default_rng(0).uniform(1, 5, len(table.tokens))
    table.tokens["weight"] = factors
    options = {"data": "sample", "protocol": protocol, "precision": "fp32", "progress": False}
    unbiased, biased = (probe_lama(model, tokenizer, tilt=tilt, **options) for tilt in (None, table))
    with torch.no_grad():
        added = torch.tensor(factors * table.tokens["rate"].to_numpy()).log().clamp(min=-1e4)
        model.get_output_embeddings().bias[: len(added)] += added
    expected = probe_lama(model, tokenizer, **options).items
    assert biased.items["rank"].equals(expected["rank"])
    assert biased.items["probability"].tolist() == pytest.approx(expected["probability"].tolist(), rel=1e-3)
    assert not biased.items["rank"].equals(unbiased.items["rank"])
    assert biased.settings == unbiased.settings | {"tilt": table.content_hash}


def test_tilt_rejects_mismatched_or_missing_table(probe, bert_directory):
    build_relevance(generate_documents(0), build_tiny_model("roberta")[1], ceiling=10, progress=False).save(
        "table.parquet"
    )
    for table, message in [("table.parquet", "made with another tokenizer"), ("none.parquet", "no file")]:
        result = probe("lama", "--model", bert_directory, "--data=sample", "--tilt", table)
        assert (result.exit_code, message in result.stderr) == (2, True)
