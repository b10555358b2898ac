import shutil
from pathlib import Path

import pytest
import torch

from factlab.core.errors import InputError
from factlab.probes.autoprompt import probe_autoprompt, save_prompt
from factlab.probes.autoprompt.data import SAMPLE_DIRECTORY
from factlab.probes.lama import probe_lama
from support.builders import build_tiny_model, save_model, write_json_lines


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("family", ["bert", "roberta", "albert"])
@pytest.mark.slow
def test_fact_triggers_reach_probe_lama_as_ids(tmp_path, quick_search, family, exact):
    model, tokenizer = build_tiny_model(family)
    directory = save_model(tmp_path / family, model, tokenizer)
    options = {"data": "sample", "precision": "fp32", "device": "cpu"}
    result = probe_autoprompt(
        "facts", directory, **quick_search | options | {"iterations": 2, "exact": exact}
    )
    save_prompt(result, "templates.jsonl")
    trigger_ids = result.provenance["templates"][0]["triggers"]["ids"]
    assert len(trigger_ids) == 5
    assert not set(trigger_ids) & set(tokenizer.all_special_ids)
    assert not any(tokenizer.decode([id_]).strip()[:1].isupper() for id_ in trigger_ids)

    entry = result.scores["TREx/P30"]
    manual_result = probe_lama(directory, relations="P30", **options)
    assert entry["manual"]["mrr"] == manual_result.scores["TREx/P30"]["mrr"]
    frequencies = {(result.items["object"] == name).mean() for name in ("Africa", "Europe", "Asia")}
    assert entry["majority"]["p@1"] in frequencies

    lama_items = probe_lama(directory, templates="templates.jsonl", **options).items
    assert lama_items["rank"].equals(result.items["rank"])
    for subject, predictions in zip(lama_items["subject"], lama_items["predictions"], strict=True):
        ids = tokenizer(subject + f" {tokenizer.mask_token}" * 6 + " .", return_tensors="pt")["input_ids"]
        *trigger_positions, mask_position = (ids[0] == tokenizer.mask_token_id).nonzero()[:, 0].tolist()
        ids[0, trigger_positions] = torch.tensor(trigger_ids)
        logits = model(ids).logits[0, mask_position]
        top_ids = [tokenizer(f"a {word}", add_special_tokens=False)["input_ids"][-1] for word in predictions]
        assert (logits[top_ids].diff() < 1e-4).all()

    edited_row = result.provenance["templates"][0] | {"template": "[X] is in [Y] ."}
    with pytest.raises(InputError, match="not this template"):
        probe_lama(directory, templates=write_json_lines(Path("edited.jsonl"), [edited_row]), **options)


def test_fact_triggers_exclude_answers(bert_directory, quick_search):
    directory = shutil.copytree(SAMPLE_DIRECTORY / "P30", "facts/P30")
    _, tokenizer = build_tiny_model()
    answers = [word for word in tokenizer.get_vocab() if word.islower() and word.isalpha()]
    for split in ("train", "dev"):
        facts = [{"sub_label": "Rome", "obj_label": answer} for answer in answers]
        write_json_lines(Path(directory, f"{split}.jsonl"), facts)
    result = probe_autoprompt(
        "facts", bert_directory, data="facts", lama_data="sample", **quick_search | {"iterations": 12}
    )
    history = result.provenance["search"]["TREx/P30"]["history"]
    trigger_ids = [id_ for entry in history for id_ in entry["triggers"]]
    assert not set(tokenizer.convert_ids_to_tokens(trigger_ids)) & set(answers)


@pytest.mark.usefixtures("hub")
def test_published_fact_prompt_matches_transformers_score(shared):
    result = probe_lama(
        "google-bert/bert-base-cased",
        data=shared / "data/lama",
        templates=shared / "data/autoprompt-facts/fact_retrieval_bert_prompts.jsonl",
        relations=["P463", "P1376"],
        precision="fp32",
    )
    assert [round(result.scores[f"TREx/{name}"]["p@1"], 3) for name in ("P463", "P1376")] == [0.640, 0.562]
