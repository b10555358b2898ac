"""LAMA's scores, against a reference implementation and against small worked examples."""

import pandas as pd
import pytest
import torch

from factlab.core.errors import ModelError
from factlab.core.identity import select_conditions
from factlab.probes.lama import probe_lama, probe_lama_together
from factlab.probes.lama.data import SAMPLE_DIRECTORY
from support import reference
from support.builders import (
    MAX_POSITIONS,
    OPTIMIZED_FAMILIES,
    REFERENCE_FAMILIES,
    build_fact,
    build_tiny_model,
    fix_logits,
    write_json_lines,
)

WORDS = (SAMPLE_DIRECTORY / "common_vocab_cased.txt").read_text().split()
LOGITS = {"the": 9, "##s": 8, "Paris": 5, "paris": 4.5, "Rome": 4, "London": 3, "Oslo": 2, "Cairo": 2}


def to_optional_list(column):
    return [None if pd.isna(value) else value for value in column]


def probe_fixed_logits(data, file, rows, logits=LOGITS, **options):
    """Probe one file with a model that always gives the same logits."""
    write_json_lines(data / file, rows)
    relation = (
        file.split("/")[0]
        if file.endswith("/test.jsonl")
        else file.removesuffix(".jsonl").removesuffix("_test")
    )
    return probe_lama(
        *fix_logits(*build_tiny_model(), logits), data=data, **{"relations": relation} | options
    )


def build_evidence_fact(sentence, answer):
    return build_fact(
        "x", "y", evidences=[{"masked_sentence": sentence, "obj_surface": answer}, {"masked_sentence": "z"}]
    )


@pytest.mark.parametrize("family", OPTIMIZED_FAMILIES + REFERENCE_FAMILIES)
def test_lama_protocol_matches_reference(family):
    model, tokenizer = build_tiny_model(family)
    items = probe_lama(model, tokenizer, data="sample", relations="P37,P19", precision="fp32").items
    for name, template in {
        "P19": "[X] was born in [Y] .",
        "P37": "The official language of [X] is [Y] .",
    }.items():
        expected = reference.compute_lama_ranks(
            model, tokenizer, reference.read_rows(SAMPLE_DIRECTORY / f"TREx/{name}.jsonl"), template, WORDS
        )
        rows = items[items["relation"] == f"TREx/{name}"]
        assert len(expected) > 10
        assert list(zip(rows["rank"], rows["filtered_rank"], strict=True)) == expected


@pytest.mark.parametrize("family", ["bert", "roberta", "albert", "distilbert", "ernie"])
def test_paper_protocol_matches_reference(data, family):
    model, tokenizer = build_tiny_model(family)
    sentences = [f"{word} was born in [MASK]." for word in WORDS[200:240]]
    # Answers from all over each top 40, or a random model would hardly ever be right.
    best = [
        reference.compute_mask_logits(model, tokenizer, sentence).topk(40).indices for sentence in sentences
    ]
    answers = [f"Nowhere, {tokenizer.decode([top[index]]).upper()}" for index, top in enumerate(best)]
    write_json_lines(data / "TREx/P19.jsonl", map(build_evidence_fact, sentences, answers, strict=False))
    items = probe_lama(model, tokenizer, data=data, relations="P19", protocol="paper", precision="fp32").items
    words = {word.lower() for word in WORDS}
    expected = [
        reference.compute_paper_rank(model, tokenizer, *pair, words)
        for pair in zip(sentences, answers, strict=True)
    ]
    assert None in expected
    assert len(set(expected)) > 3
    assert to_optional_list(items["rank"]) == expected


def test_ranks_handle_filtering_ties_and_skips(data):
    rows = [("A", "Rome"), ("A", "Paris"), ("A", "Rome"), ("B", "Oslo"), ("C", "Rome"), ("D", "Atlantis")]
    result = probe_fixed_logits(data, "TREx/P19.jsonl", [build_fact(*row) for row in rows])
    assert result.items["rank"].tolist() == [3, 2, 6, 3]
    assert result.items["filtered_rank"].tolist() == [2, 2, 6, 3]
    assert result.items["row"].tolist() == [0, 1, 3, 4]
    assert result.items["predictions"][0][:3] == ["the", "Paris", "Rome"]
    entry = result.scores["TREx/P19"]
    assert (entry["n"], entry["p@1"], entry["p@10"]) == (4, 0, 1)
    assert entry["mrr"] == pytest.approx((1 / 3 + 1 / 2 + 1 / 6 + 1 / 3) / 4)
    assert entry["filtered"]["mrr"] == pytest.approx((1 / 2 + 1 / 2 + 1 / 6 + 1 / 3) / 4)
    assert entry["baseline"]["mrr"] == pytest.approx((1 + 1 + 1 / 2 + 1 / 3) / 4)
    assert entry["skipped"] == {"repeated": 1, "object is not a candidate": 1}


def test_uniform_logits_rank_answer_last(data):
    result = probe_fixed_logits(data, "TREx/P19.jsonl", [build_fact("A", "Rome")], logits={})
    assert result.items["rank"].tolist() == [result.provenance["candidate_tokens"]]
    paper = probe_fixed_logits(
        data, "TREx/P19.jsonl", [build_evidence_fact("[MASK]", "Rome")], logits={}, protocol="paper"
    )
    assert paper.scores["TREx"]["mrr"] == 0


def test_rank_above_max_rank_scores_zero(data, monkeypatch):
    monkeypatch.setattr("factlab.core.metrics.MAX_RANK", 3)
    result = probe_fixed_logits(data, "TREx/P19.jsonl", [build_fact("A", "Rome"), build_fact("B", "London")])
    assert result.scores["TREx"]["mrr"] == pytest.approx(1 / 6)


def test_rejected_rows_are_excluded(data):
    def build_judged_fact(object_, votes):
        return build_fact("A", object_, judgments=[{"judgment": vote} for vote in votes.split()])

    rows = [
        build_judged_fact("Paris", "yes no skip"),
        build_judged_fact("London", "no"),
        build_judged_fact("London", "yes no"),
    ]
    result = probe_fixed_logits(data, "Google_RE/place_of_birth_test.jsonl", rows)
    assert result.items[["row", "rank", "filtered_rank"]].to_numpy().tolist() == [[2, 4, 4]]
    assert result.scores["Google_RE"]["skipped"] == {"rejected by its raters": 2}


def test_squad_rows_do_not_filter_each_other(data):
    rows = [
        build_fact("Squad", "Paris", masked_sentences=["One.", "It is [MASK] or [MASK]."]),
        build_fact("Squad", "Rome", masked_sentences=["Or [MASK]."]),
        build_fact("Squad", "Rome", masked_sentences=["a " * 100, "[MASK]"]),
    ]
    result = probe_fixed_logits(data, "Squad/test.jsonl", rows)
    assert result.items["prompt"].tolist() == ["One. It is [MASK] or [MASK].", "Or [MASK]."]
    assert result.items["filtered_rank"].tolist() == [2, 3]
    assert result.scores["Squad"]["skipped"] == {"over 100 words": 1}


def test_conceptnet_is_broken_down_by_predicate(data):
    rows = [
        {
            "sub": "x",
            "obj": object_,
            "obj_label": object_,
            "pred": pred,
            "masked_sentences": [f"{pred} [MASK]"],
        }
        for pred, object_ in [("IsA", "Paris"), ("IsA", "Rome"), ("HasA", "London")]
    ]
    result = probe_fixed_logits(data, "ConceptNet/test.jsonl", rows)
    assert result.items["filtered_rank"].tolist() == [2, 2, 4]
    assert result.scores["ConceptNet"]["mrr"] == pytest.approx((1 / 2 + 1 / 3 + 1 / 4) / 3)
    assert result.scores["ConceptNet/HasA"]["mrr"] == 1 / 4


def test_dataset_score_is_mean_over_nonempty_relations(data):
    write_json_lines(data / "TREx/P30.jsonl", [build_fact("A", "Atlantis")])
    write_json_lines(data / "TREx/P36.jsonl", [build_fact(subject, "London") for subject in "ABC"])
    result = probe_fixed_logits(
        data, "TREx/P19.jsonl", [build_fact("A", "Paris")], relations=["P19", "P30", "P36"]
    )
    entry = result.scores["TREx"]
    assert (entry["n"], entry["relations"], entry["mrr"]) == (4, 2, (1 / 2 + 1 / 4) / 2)
    assert entry["over_facts"]["mrr"] == (1 / 2 + 3 / 4) / 4
    assert (result.scores["TREx/P30"]["n"], result.scores["TREx/P30"]["mrr"]) == (0, None)
    assert "nothing to score in 1 of its relations" in entry["partial"]


def test_paper_protocol_rules(data):
    rows = [
        build_evidence_fact("In [MASK].", "ROME"),  # behind the, Paris and paris; ##s is not in the list
        build_evidence_fact("In [MASK] and [MASK].", "London, Paris"),
        build_evidence_fact("In [MASK].", "New York"),
        build_evidence_fact("a " * 200 + "[MASK]", "London"),
        build_evidence_fact("a " * 500 + "[MASK]", "Rome"),
        build_evidence_fact("No blank.", "Rome"),
        build_fact("x", "Rome"),
    ]
    result = probe_fixed_logits(data, "TREx/P19.jsonl", rows, protocol="paper")
    assert to_optional_list(result.items["rank"]) == [4, 2, None, 5]
    assert to_optional_list(result.items["filtered_rank"]) == [2, 2, None, 2]
    entry = result.scores["TREx/P19"]
    assert entry["mrr"] == pytest.approx((1 / 4 + 1 / 2 + 1 / 5) / 4)
    assert entry["mrr_several_masks_zero"] == pytest.approx((1 / 4 + 1 / 5) / 4)
    assert (entry["not_one_token"], entry["cut"], result.provenance["max_tokens"]) == (
        1 / 4,
        1,
        MAX_POSITIONS,
    )
    assert entry["skipped"] == {"over 500 tokens": 1, "no mask": 1, "no evidence": 1}


def test_uncased_model_counts_case_variants_once(data):
    (data / "words").write_text("Paris\nparis\nPARIS\nRome\n")
    write_json_lines(
        data / "TREx/P19.jsonl", [build_fact("A", "Paris"), build_fact("A", "paris"), build_fact("B", "ROME")]
    )
    result = probe_lama(*build_tiny_model("distilbert"), data=data, relations="P19", vocab=data / "words")
    assert (result.settings["candidates"]["words"], result.provenance["candidate_tokens"]) == (4, 2)
    assert result.scores["TREx"]["n"] == 3
    assert result.items["filtered_rank"].tolist() == result.items["rank"].tolist()


def test_full_vocabulary_includes_word_pieces(data):
    assert probe_fixed_logits(data, "TREx/P19.jsonl", [build_fact("A", "Rome")], vocab="full").items[
        "rank"
    ].tolist() == [5]


@pytest.mark.parametrize("vocab", [None, "full"])
@pytest.mark.slow
def test_multiple_models_share_candidates_and_facts(tmp_path, vocab):
    models = [build_tiny_model("bert"), build_tiny_model("roberta"), build_tiny_model("distilbert")]
    options = {"data": "sample", "vocab": vocab, "precision": "fp32"}
    together = probe_lama_together(models, **options)
    assert all(
        select_conditions(result.settings) == select_conditions(together[0].settings) for result in together
    )
    assert all(result.items["prompt"].equals(together[0].items["prompt"]) for result in together)
    assert 100 < len(together[0].items) < len(probe_lama(*models[0], **options).items)
    if vocab is None:
        shared = [
            word
            for word in WORDS
            if all(reference.find_single_token(tokenizer, word) for _, tokenizer in models)
        ]
        (tmp_path / "shared").write_text("\n".join(shared))
        alone = probe_lama(*models[1], **options | {"vocab": tmp_path / "shared"})
        assert select_conditions(alone.settings) == select_conditions(together[1].settings)
        assert alone.scores == together[1].scores


def test_paper_protocol_keeps_all_facts_for_multiple_models():
    results = probe_lama_together(
        [build_tiny_model("bert"), build_tiny_model("roberta")], data="sample", protocol="paper"
    )
    assert [len(result.items) for result in results] == [200, 200]
    assert results[0].scores["TREx"]["not_one_token"] != results[1].scores["TREx"]["not_one_token"]


@pytest.mark.parametrize("subject", ["[Y]", "[MASK]", "[X] [SEP]", "[bold]A[/]"])
def test_special_tokens_in_subject_stay_text(data, subject):
    model, tokenizer = build_tiny_model()
    # Spaced out, the same characters are the same tokens and cannot be mistaken for anything.
    spaced = subject.replace("[", "[ ")
    write_json_lines(data / "TREx/P19.jsonl", [build_fact(subject, "Rome"), build_fact(spaced, "Rome")])
    items = probe_lama(model, tokenizer, data=data, relations="P19").items
    assert items["subject"].tolist() == [subject, spaced]
    assert items["masks"].tolist() == [1, 1]
    assert items["probability"][0] == items["probability"][1]


@pytest.mark.parametrize("protocol", ["lama", "paper"])
@pytest.mark.parametrize("precision", ["auto", "fp32", "bf16"])
def test_nan_logits_raise_model_error(protocol, precision):
    model, tokenizer = build_tiny_model()
    model.bert.encoder.layer[0].attention.self.key.weight.data[0, 0] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        probe_lama(model, tokenizer, data="sample", protocol=protocol, precision=precision)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["bert", "modernbert", "ernie"])
def test_in_memory_model_is_not_modified(tmp_path, family, dtype):
    model, tokenizer = build_tiny_model(family)
    expected = probe_lama(model.to(dtype).float(), tokenizer, data="sample", limit=3).scores
    model.to(dtype).train().base_model.embeddings.eval()

    def capture_state():
        weights = [
            (weight.data_ptr(), weight.dtype, weight.requires_grad, weight.grad, weight.tolist())
            for weight in model.parameters()
        ]
        modules = [
            (module.training, sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()
        ]
        process = torch.get_rng_state().tolist(), torch.is_grad_enabled(), torch.get_num_threads()
        return weights, modules, model.config.to_dict(), process

    before = capture_state()
    result = probe_lama(model, tokenizer, data="sample", limit=3)
    assert capture_state() == before
    assert result.scores == expected  # so dropout was off
    assert result.table.loc["TREx", "filtered.mrr"] == expected["TREx"]["filtered"]["mrr"]
    assert set(tmp_path.iterdir()) <= {tmp_path / "cache"}
