"""Every objective from end to end: training, resuming, probing and invalid options."""

import re
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from factlab.core.backends.heads import compute_head_logits
from factlab.core.backends.trainable import EncoderTrainingBackend
from factlab.core.data.encoding import SpecialTokenTemplate, TokenizedTexts
from factlab.core.errors import FactlabError, InputError, ModelError
from factlab.core.scoring import make_scorer
from factlab.probes.choice import probe_facts
from factlab.probes.exposure import probe_exposure
from factlab.probes.fill import probe_fill
from factlab.probes.finetune import probe_glue
from factlab.probes.lama import probe_lama
from factlab.trainer import pretrain as pretrain_function
from factlab.trainer import preview
from factlab.trainer.masking_config import OBJECTIVES
from factlab.trainer.objectives.mlm import MaskedLM
from support.builders import (
    build_tiny_decoder,
    build_tiny_model,
    build_tokenizer,
    generate_sentences,
    save_model,
    write_json_lines,
)

BIRTHPLACES = {"Dante": "Rome", "Hugo": "Paris", "Ovid": "Parisxq"}
PROBE_OPTIONS = {"runs": "runs", "data": "sample", "progress": False}
DOCS_DIRECTORY = Path(__file__).parents[3] / "docs"


class MaskOnly(MaskedLM):
    description = "Every selected token becomes the mask token."

    def build_batch(self, context, text, rng):
        batch = super().build_batch(context, text, rng)
        input_ids = batch.inputs.values.copy()
        input_ids[batch.target_indices] = context.tokenizer.mask_token_id
        return replace(batch, inputs=batch.inputs.with_values(input_ids))


def train_model(arm="uu", text=None, tokenizer=None, **options):
    """Train for a few steps: a tiny model from scratch, unless there is a `start_from`."""
    defaults = {"steps": 6, "batch_size": 6, "length": 32, "held_out": 8, "device": "cpu", "progress": False}
    if "start_from" not in options:
        defaults["size"] = "tiny"
        tokenizer = tokenizer or build_tokenizer("cased")
    return pretrain_function(arm, text or generate_sentences(0), tokenizer, **defaults | options)


def assert_same_weights(actual_run, expected_run):
    """Compare the model and all auxiliary modules."""
    actual, expected = (
        {
            str(path.relative_to(run.model_folder)): load_file(path)
            for path in run.model_folder.rglob("model.safetensors")
        }
        for run in (actual_run, expected_run)
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def probe_birthplaces(model, **options):
    rows = [{"subject": person, "object": city} for person, city in BIRTHPLACES.items()]
    path = write_json_lines(Path("facts.jsonl"), rows)
    return probe_facts(path, model, templates="[X] was born in [Y] .", runs="runs", progress=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize("objective", list(OBJECTIVES)[1:])
def test_objective_resumes_exactly_learns_and_can_be_probed(objective, after_update):
    after_update(3, lambda _: signal.raise_signal(signal.SIGTERM))
    options = {"objective": objective, "lama_every": 6, "lama_limit": 2, "data": "sample"}
    with pytest.raises(SystemExit):
        train_model("uw", **options)
    run = train_model("uw", **options)
    name, held_out_losses = run.folder.name, run.log["held_out_loss"].dropna().tolist()
    assert name == f"uw-{objective.removeprefix('mlm+')}"
    assert_same_weights(run, train_model("uw", objective=objective, name="uninterrupted"))
    assert held_out_losses[1] < held_out_losses[0]
    assert run.summary["tokens"] == train_model(name="mlm").summary["tokens"]

    auto_class = re.search(r"loads with `(\w+)`", (run.model_folder / "README.md").read_text())[1]
    _, loading_info = getattr(transformers, auto_class).from_pretrained(
        run.model_folder, output_loading_info=True
    )
    assert not any(loading_info.values())
    encoding = transformers.AutoTokenizer.from_pretrained(run.model_folder)("a")
    assert ("token_type_ids" in encoding) == objective.startswith(("mlm", "electra"))
    assert_same_weights(train_model(start_from=name, objective=objective, steps=0, name="reloaded"), run)

    lama_result = probe_lama(name, protocol="paper", limit=2, **PROBE_OPTIONS)
    assert lama_result.scores["TREx"]["mrr"] == run.log["lama.scores.TREx.mrr"][6]
    assert probe_birthplaces(name).scores["facts"]["n"] == 3
    assert probe_glue("rte", name, steps=2, limit=4, **PROBE_OPTIONS).scores["rte"]["n"] > 0
    exposure_result = probe_exposure(name, corpus=generate_sentences(0), limit=1, **PROBE_OPTIONS)
    assert exposure_result.provenance["sequences"] == 36


@pytest.mark.slow
def test_electra_is_probed_with_either_model_and_fine_tuned_as_discriminator():
    directory = train_model(objective="electra").model_folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    generator = transformers.AutoModelForMaskedLM.from_pretrained(directory / "generator")
    discriminator = transformers.AutoModelForPreTraining.from_pretrained(directory)
    assert torch.equal(generator.get_output_embeddings().weight, discriminator.get_input_embeddings().weight)
    generator_scores = probe_birthplaces(generator, tokenizer=tokenizer, name="generator").items["score"]
    assert probe_birthplaces("uu-electra").items["score"].tolist() == generator_scores.tolist()

    expected_scores = []
    for person, city in BIRTHPLACES.items():
        input_ids = tokenizer(f"{person} was born in {city} .", return_tensors="pt")["input_ids"]
        logits = discriminator(input_ids).logits[0, -2 - len(tokenizer.tokenize(city)) : -2]
        expected_scores.append((1 - logits.sigmoid()).log().mean().item())
    scores = probe_birthplaces("uu-electra", scoring="discriminator", precision="fp32").items["score"]
    assert scores.tolist() == pytest.approx(expected_scores, abs=1e-5)
    glue_result = probe_glue("rte", "uu-electra", steps=1, keep_model=True, **PROBE_OPTIONS)
    assert transformers.AutoConfig.from_pretrained(glue_result.provenance["kept_model"]).hidden_size == 128

    save_model(Path("standalone"), discriminator, tokenizer)
    standalone_result = probe_birthplaces("standalone", scoring="discriminator", precision="fp32")
    assert standalone_result.items["score"].equals(scores)
    assert probe_glue("rte", "standalone", steps=1, **PROBE_OPTIONS).run == "standalone"
    with pytest.raises(ModelError, match="cannot fill a blank"):
        probe_birthplaces("standalone")
    with pytest.raises(ModelError, match="is not one"):
        probe_birthplaces(directory / "generator", scoring="discriminator")


def test_xlnet_fill_hides_mask_positions_from_all_tokens():
    model, tokenizer = build_tiny_decoder("xlnet")
    ids = tokenizer("Dante was born in Rome and Paris .")["input_ids"]
    mask_positions = [ids.index(tokenizer.encode(word)[1]) for word in (" Rome", " Paris")]
    perm_mask, target_mapping = torch.zeros(1, len(ids), len(ids)), torch.zeros(1, 1, len(ids))
    perm_mask[:, :, mask_positions] = 1
    target_mapping[0, 0, mask_positions[0]] = 1
    logits = model(torch.tensor([ids]), perm_mask=perm_mask, target_mapping=target_mapping).logits[0, 0]
    expected = logits.softmax(0).topk(3).values.tolist()
    predictions = probe_fill("Dante was born in [MASK] and [MASK] .", (model, tokenizer), top=3)
    assert predictions.query("mask == 1")["probability"].tolist() == pytest.approx(expected, rel=1e-4)
    assert make_scorer(model, tokenizer).name == "within-word"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart", "xlnet"])
def test_decoder_classifier_gives_same_logits_padded_and_unpadded(family):
    """Training pads its inputs, and scoring does not."""
    directory = save_model(Path(family), *build_tiny_decoder(family))
    result = probe_glue("rte", directory, as_text=False, steps=2, keep_model=True, **PROBE_OPTIONS)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(result.provenance["kept_model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    sides = [
        TokenizedTexts.encode(texts, tokenizer) for texts in (["Paris is here", "Rome"], ["It is", "No"])
    ]
    inputs = SpecialTokenTemplate(tokenizer, 2, with_types=False).join(
        sides, [side.starts for side in sides], [side.counts for side in sides]
    )
    backend, row_indices = EncoderTrainingBackend(model, tokenizer, "fp32"), np.arange(2)
    padded_logits = compute_head_logits(backend, inputs, row_indices, per_token=False, training=False)
    rows = [torch.tensor(inputs.pack(row_indices[[index]])[0]).long()[None] for index in row_indices]
    expected_logits = torch.cat([model(row).logits for row in rows])
    torch.testing.assert_close(padded_logits, expected_logits, atol=1e-4, rtol=1e-4)
    assert (rows[0][0, 1:-1] == tokenizer.eos_token_id).any()  # between the two texts
    assert probe_lama(directory, limit=1, **PROBE_OPTIONS).run == family


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["mlm", "mlm+sbo", "electra", "t5", "bart", "xlnet", "causal"])
def test_objective_handles_single_tokens_long_words_and_text_without_spaces(objective):
    run = train_model(
        text=["a", "Paris", "zq" * 200, "東京は日本の首都です。" * 9, "."],
        tokenizer=build_tokenizer("byte-level"),
        objective=objective,
        masking=None if objective == "causal" else "span",
        held_out=0,
        batch_size=2,
        steps=16,
    )
    assert 0 < run.summary["loss"] < 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_rate": 15}, "above 0 and below 1"),
        ({"mask_rate": float("nan")}, "a finite number"),
        ({"objective": "T-5"}, "Did you mean t5"),
        ({"phrases": []}, "is empty"),
        ({"phrases": ["Rome Rome Rome Rome Rome", "Paris"]}, "None of the 2 phrases"),
        ({"masking": "phrase", "text": ["Paris is here"]}, "No phrase occurs"),
        ({"masking": "word", "span_length": 3}, "is for --masking span"),
        ({"span_length": 4, "max_span": 3}, "cannot have"),
        ({"noise": "mask"}, "is for --objective bart"),
        ({"arm": "uu19", "mask_rate": 0.3}, "every arm has 0.3"),
        ({"arm": "vw", "objective": "causal"}, "masks none, so vw has no meaning"),
        ({"objective": "causal", "masking": "word"}, "masks none"),
        ({"arm": "vu", "objective": "bart", "noise": "shuffle,insert"}, "hides none"),
        ({"objective": "bart", "noise": "rotate", "mask_rate": 0.2}, "selects no tokens"),
        ({"objective": "mlm+nsp", "text": ["Paris is here.", "Rome is not."]}, "0.0% of the sequences"),
        ({"objective": "mlm+sop", "text": ["Paris is here. Rome is"]}, "two whole sentences"),
        ({"objective": "mlm+nsp", "text": ["Paris is here. Rome is not."]}, "only one"),
        ({"objective": "bart", "noise": "shuffle", "text": ["Paris is here."]}, "a second sentence"),
        ({"objective": "mlm+sop", "pack": True}, "Omit --pack"),
        ({"objective": "t5", "tokenizer": "t5", "masking": "token", "mask_rate": 0.5}, "tokenizer has 4"),
        ({"objective": "t5", "tokenizer": "gpt2"}, "special token after a text"),
        ({"objective": "bart", "tokenizer": "t5"}, "no mask token"),
        ({"objective": "t5", "start_from": "bert"}, "continues from T5.*Give --objective mlm"),
        ({"start_from": "gpt2"}, "Give --objective causal"),
        ({"objective": "electra", "start_from": "bert"}, "a run of --objective electra"),
    ],
)
def test_invalid_objective_options_fail_before_training(options, message):
    for family in {options.get("tokenizer"), options.get("start_from")} - {None}:
        save_model(Path(family), *(build_tiny_model() if family == "bert" else build_tiny_decoder(family)))
    with pytest.raises(FactlabError, match=message):
        train_model(**options, held_out=0)
    assert not list(Path().glob("runs/*/log.jsonl"))


@pytest.mark.slow
def test_sentence_head_is_added_to_model_without_one(bert_directory):
    first_run, second_run = (
        train_model(start_from=bert_directory, objective="mlm+nsp", seed=seed, dropout=0.2) for seed in (0, 1)
    )
    assert first_run.summary["settings"] == second_run.summary["settings"] | {"seed": 0}
    assert first_run.log["held_out_sentences_loss"].count() == 2


@pytest.mark.slow
def test_saved_mined_phrases_reproduce_run():
    run = train_model(masking="phrase")
    phrases_path = run.folder / "phrases.txt"
    assert "Rome Paris" in phrases_path.read_text().splitlines()
    assert re.search(r"Phrases cover [1-9]", run.state.metadata["text"])
    assert_same_weights(train_model(phrases=phrases_path, name="from-file"), run)
    with pytest.raises(InputError, match="phrases was"):
        train_model(phrases=["Rome Paris", "New York"], name="from-file")


def test_custom_objective_is_used_and_stored_by_class_name():
    run = train_model("vw", objective=MaskOnly)
    assert (run.folder.name, run.summary["settings"]["objective"]) == ("vw-maskonly", "maskonly")
    assert MaskOnly.description in (run.model_folder / "README.md").read_text()
    examples = preview("uu", generate_sentences(0), build_tokenizer("cased"), objective=MaskOnly, examples=20)
    assert {example.inputs[position] for example in examples for position in example.marked} == {"[MASK]"}


@pytest.mark.slow
def test_documented_objective_trains(corpus):
    manual = "".join(path.read_text(encoding="utf-8") for path in DOCS_DIRECTORY.glob("*.md"))
    (script,) = [
        code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "class MaskOnly" in code
    ]
    shutil.copy(corpus, "texts.txt")
    build_tokenizer("cased").save_pretrained("bert-base-cased")
    namespace = {}
    exec(script.replace("steps=100", "steps=3"), namespace)
    run = namespace["run"]
    assert (run.folder.name, run.summary["steps"]) == ("vw-maskonly", 3)
    assert MaskOnly.description in (run.model_folder / "README.md").read_text()
