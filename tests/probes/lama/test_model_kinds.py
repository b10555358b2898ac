"""LAMA and `probe fill` with causal and text-to-text models."""

import json
from pathlib import Path

import pytest
import torch

from factlab.core.errors import ModelError
from factlab.probes.fill import probe_fill
from factlab.probes.lama import probe_lama
from support.builders import build_tiny_decoder, save_model, write_json_lines


@torch.no_grad()
def compute_next_logits(model, tokenizer, prompt):
    before, _, after = prompt.partition("[MASK]")
    if not model.config.is_encoder_decoder:
        return model(torch.tensor([[0, *tokenizer.encode(before.rstrip())]])).logits[0, -1]
    if model.config.model_type == "t5":
        source, decoder_ids = (
            f"{before.rstrip()}<extra_id_0>{after}",
            [0, tokenizer.convert_tokens_to_ids("<extra_id_0>")],
        )
    else:
        source, decoder_ids = f"{before}<mask>{after}", [2, *tokenizer.encode(before.rstrip())[:-1]]
    return model(
        torch.tensor([tokenizer.encode(source)]), decoder_input_ids=torch.tensor([decoder_ids])
    ).logits[0, -1]


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom", "t5", "bart"])
def test_decoder_ranks_match_reference_forward(family):
    model, tokenizer = build_tiny_decoder(family)
    directory = save_model(Path(family), model, tokenizer)
    items = probe_lama(directory, data="sample", relations="P19,P36", vocab="full", precision="fp32").items
    assert len(items) > 10
    for item in items.itertuples():
        logits = compute_next_logits(model, tokenizer, item.prompt)
        answer = tokenizer.encode(f"a {item.object}", add_special_tokens=False)[-1]
        assert item.rank == (logits >= logits[answer]).sum()
    probabilities = probe_fill(item.prompt, directory, top=2)["probability"]
    assert probabilities.tolist() == pytest.approx(logits.softmax(0).topk(2).values.tolist(), rel=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "t5", "bart"])
def test_long_prompt_is_truncated(family, data):
    write_json_lines(
        data / "Squad/test.jsonl", [{"obj_label": "Paris", "masked_sentences": ["a " * 90 + "[MASK] ."]}]
    )
    assert (
        probe_lama(*build_tiny_decoder(family), data=data, relations="Squad", protocol="paper").scores[
            "Squad"
        ]["cut"]
        == 1
    )


def test_hidden_subject_is_reported(probe, report):
    save_model(Path("gpt2"), *build_tiny_decoder("gpt2"))
    write_json_lines(Path("t.jsonl"), [{"relation": "P36", "template": "It is [Y] , the capital of [X] ."}])
    arguments = "lama", "--model=gpt2", "--data=sample", "--templates=t.jsonl", "--relations=P19,P36"
    scores = json.loads(probe(*arguments, "--json").stdout)["scores"]
    assert [scores[key]["subject_hidden"] for key in ("TREx/P19", "TREx/P36")] == [0, scores["TREx/P36"]["n"]]
    output = probe(*arguments).stdout
    assert ("P36 * ^" in output, "P19 * ^" in output) == (True, False)
    assert "some or all facts of** TREx/P36." in report("compare", "gpt2").stdout


def test_unsupported_model_is_refused(probe):
    model, tokenizer = build_tiny_decoder("gpt2")
    with pytest.raises(ModelError, match="no causal-LM head"):
        probe_lama(model.transformer, tokenizer, data="sample")
    translator = build_tiny_decoder("bart")[0]
    with pytest.raises(ModelError, match="cannot fill a"):
        probe_lama(translator, tokenizer, data="sample")
    result = probe(
        "autoprompt", "sst2", "--data=sample", "--model", save_model(Path("gpt2"), model, tokenizer)
    )
    assert "is not a masked language model" in result.stderr
