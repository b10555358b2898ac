import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import TrainingArguments

from factlab.trainer import MaskingCollator, WeightedTrainer
from support.builders import build_tiny_model

DOCS_PAGE = Path(__file__).parents[3] / "docs" / "python-api.md"


@pytest.mark.slow
def test_documented_examples_train_the_model(corpus, table, bert_directory):
    shutil.copytree(bert_directory, "bert-base-cased")  # a local directory takes precedence over a Hub id
    shutil.copy(corpus, "texts.txt")
    table.save("relevance.parquet")
    _, _, section = DOCS_PAGE.read_text(encoding="utf-8").partition("## Custom training loops")
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        exec(example, namespace)
    trainer, bias = namespace["trainer"], namespace["model"].cls.predictions.bias
    assert trainer.state.global_step == 12
    assert not torch.equal(trainer.model.cls.predictions.bias.cpu(), bias)
    assert bias.grad.any()


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("accumulation_steps", [1, 4])
def test_weighted_trainer_normalizes_by_total_step_weight(corpus, table, accumulation_steps, is_weighted):
    model, tokenizer = build_tiny_model(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    texts = corpus.read_text(encoding="utf-8").splitlines()[:8]
    examples = [tokenizer(text, truncation=True, max_length=64) for text in texts]
    batch = MaskingCollator(tokenizer, table)(examples)

    has_label = batch["labels"] != -100
    targets = batch["labels"][has_label]
    weights = torch.tensor(table.tokens["weight"].to_numpy())[targets]
    if not is_weighted:
        weights = torch.ones_like(weights)
    outputs = model(**batch)
    log_probabilities = outputs.logits[has_label].log_softmax(1)[range(len(targets)), targets]
    expected_loss = -(weights * log_probabilities).sum() / weights.sum()
    bias = model.cls.predictions.bias
    expected_bias = bias.detach() - torch.autograd.grad(expected_loss, bias)[0]

    dataset = [{key: tensor[row] for key, tensor in batch.items()} for row in range(8)]
    arguments = TrainingArguments(
        "out",
        max_steps=1,
        per_device_train_batch_size=8 // accumulation_steps,
        gradient_accumulation_steps=accumulation_steps,
        optim="sgd",
        learning_rate=1,
        max_grad_norm=0,
        use_cpu=True,
    )
    trainer = WeightedTrainer(
        model,
        arguments,
        train_dataset=dataset,
        processing_class=tokenizer,
        relevance=table if is_weighted else None,
    )
    assert trainer.evaluate(dataset)["eval_loss"] == pytest.approx(outputs.loss.item(), rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(expected_loss.item(), rel=1e-5)
    torch.testing.assert_close(bias.detach(), expected_bias, atol=1e-5, rtol=0)
