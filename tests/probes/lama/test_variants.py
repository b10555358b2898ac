import json
from pathlib import Path

import pandas as pd
import pytest
from scipy.stats import spearmanr

from factlab.probes.lama import LamaConfig, probe_lama
from factlab.probes.lama.variants import uhn
from factlab.probes.lama.variants.probe import VariantProbe
from factlab.reports import build_report
from support import reference
from support.builders import (
    build_fact,
    build_tiny_decoder,
    build_tiny_model,
    fix_logits,
    save_model,
    write_json_lines,
)

OPTIONS = {"vocab": "full", "precision": "fp32"}


def compute_reference_logits(item):
    model, tokenizer = build_tiny_model()
    answer = reference.find_single_token(tokenizer, item.answers[0])
    return answer, *(
        reference.compute_mask_logits(model, tokenizer, prompt)
        for prompt in (item.prompt, item.contrast_prompt)
    )


def test_negated_metrics_match_reference(data):
    negations = {"P19": "[X] was not born in [Y] .", "P30": "[X] is located in [Y] ."}
    write_json_lines(
        Path("n/relations.jsonl"),
        [{"relation": key, "template_negated": text} for key, text in negations.items()],
    )
    row = {"obj_label": "Paris", "masked_sentences": ["It is [MASK]."]}
    write_json_lines(data / "Squad/test.jsonl", [row, row | {"negated": ["It is not [MASK]."]}])
    result = probe_lama(
        *build_tiny_model(),
        data=data,
        variant="negated",
        variant_data="n",
        relations="P19,P30,Squad",
        **OPTIONS,
    )
    for item in result.items.itertuples():
        _, original, negated = compute_reference_logits(item)
        assert " not " in item.contrast_prompt
        assert (item.same_top, item.spearman) == pytest.approx(
            (float(original.argmax() == negated.argmax()), spearmanr(original, negated)[0]), abs=1e-4
        )
    assert (result.scores["TREx/P30"]["n"], result.scores["Squad"]["skipped"]) == (0, {"no negation": 1})


def test_official_negation_errors_are_corrected(data):
    write_json_lines(data / "TREx/P103.jsonl", [build_fact("Dante", "Paris")])
    row = {
        "relation": "P103",
        "template": "The native language of [X] is [Y] .",
        "template_negated": "[X] is not owned by [Y] .",
    }
    write_json_lines(data / "relations.jsonl", [row])
    items = probe_lama(*build_tiny_model(), data=data, variant="negated", relations="P103").items
    assert items["contrast_prompt"].tolist() == ["The native language of Dante is not [MASK] ."]


def test_bias_ranks_match_reference(bert_directory):
    result = probe_lama(
        bert_directory, data="sample", variant="bias", relations="P19,P36,Squad", runs="runs", **OPTIONS
    )
    for item in result.items.itertuples():
        answer, original, prior = compute_reference_logits(item)
        assert item.contrast_prompt == item.prompt.replace(item.subject, "N/A")
        expected = [(logits >= logits[answer]).sum() for logits in (original, prior, original - prior)]
        assert [item.rank, item.contrast_rank, item.debiased_rank] == expected
    original = probe_lama(bert_directory, data="sample", relations="P19,P36", runs="runs", **OPTIONS)
    assert result.scores["TREx"]["mrr"] == pytest.approx(original.scores["TREx"]["mrr"])
    scores = build_report("tiny-bert").scores.query("table == 'bias'").set_index("measure")["value"]
    assert scores.to_dict() == pytest.approx({name: result.scores["TREx"][name] for name in scores.index})
    assert len(scores) == 3


def test_misprimed_ranks_match_reference(probe, bert_directory):
    row = build_fact(
        "Dante",
        "Paris",
        masked_sentences=["Dante is in [MASK] ."],
        masked_misprimed=["Rome? Dante is in [MASK] ."],
    )
    write_json_lines(Path("m/GoogleRE/random/place_of_birth.jsonl"), [row])
    arguments = "lama", "--model", bert_directory, "--variant=misprimed", "--variant-data=m", "--vocab=full"
    printed = json.loads(probe(*arguments, "--precision=fp32", "--json").stdout)
    item = next(pd.read_parquet(next(Path("runs").glob("*/results/*.parquet"))).itertuples())
    answer, _, primed = compute_reference_logits(item)
    assert (item.contrast_prompt, item.contrast_rank) == (
        row["masked_misprimed"][0],
        (primed >= primed[answer]).sum(),
    )
    assert printed["scores"]["Google_RE/place_of_birth"]["n"] == 1
    assert "1 of 45 relations" in probe(*arguments).stdout


def test_uhn_filters_by_rule_or_by_files(data, monkeypatch):
    monkeypatch.setattr(
        uhn,
        "FILTER_MODEL",
        str(
            save_model(
                Path("filter-model"),
                *fix_logits(*build_tiny_model(), {"Rome": 4, "Oslo": 3, "Lima": 2, "Paris": 1}),
            )
        ),
    )
    rows = [build_fact("Dante", "Rome"), build_fact("Dante", "Paris"), build_fact("Count of PARIS", "Paris")]
    for name in ("P19", "P36"):
        write_json_lines(data / f"TREx/{name}.jsonl", rows)
    options = {"data": data, "variant": "uhn", "relations": "P19,P36"}
    items = probe_lama(*build_tiny_model(), **options).items
    assert items.groupby("relation")["row"].agg(list).to_dict() == {"TREx/P19": [1], "TREx/P36": [0, 1]}
    for name in ("P19", "P36"):
        write_json_lines(Path(f"u/TREx_UHN/{name}.jsonl"), rows[2:])
    from_files = probe_lama(*build_tiny_model(), variant_data="u", **options)
    assert (from_files.items["row"].tolist(), from_files.scores["TREx"]["skipped"]) == (
        [2, 2],
        {"guessable from the name": 4},
    )


def test_negation_after_mask_is_skipped_for_causal_model():
    negations = {"P19": "[X] was not born in [Y] .", "P36": "The capital of [X] is [Y] , not ."}
    write_json_lines(
        Path("n/relations.jsonl"),
        [{"relation": key, "template_negated": text} for key, text in negations.items()],
    )
    scores = probe_lama(
        *build_tiny_decoder("gpt2"), data="sample", variant="negated", variant_data="n", relations="P19,P36"
    ).scores
    assert (scores["TREx/P36"]["same_top"], scores["TREx"]["n"]) == (None, scores["TREx/P19"]["n"])
    assert "the model sees no difference" in scores["TREx/P36"]["skipped"]


def test_negation_matches_relation_name_in_any_case(data):
    row = {"relation": "p19", "template": "[X] is [Y] .", "template_negated": "[X] is not [Y] ."}
    write_json_lines(data / "relations.jsonl", [row])
    (relation,) = (
        VariantProbe(LamaConfig(data=data, variant="negated", relations="P19")).load_data().relations
    )
    assert relation.examples[0].contrast[0].endswith(" is not ")
