"""The frozen model, the label words and the trigger search, each against a naive implementation."""

import copy

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from factlab.core.data.samplers import RandomStream, create_rng
from factlab.core.models.source import ModelSource
from factlab.core.tokenization.trigger_templates import TriggerTemplate
from factlab.probes.autoprompt import label_word_search
from factlab.probes.autoprompt.config import SearchSettings
from factlab.probes.autoprompt.frozen_model import FrozenModel, LabeledExamples
from factlab.probes.autoprompt.label_word_search import find_label_words, fit_logistic
from factlab.probes.autoprompt.objectives import AnswerTokenObjective, ClassificationObjective
from factlab.probes.autoprompt.search import SearchState, TriggerSearch
from factlab.probes.config import ProbeConfig
from factlab.probes.model_handle import ModelHandle
from support.builders import (
    OPTIMIZED_FAMILIES,
    REFERENCE_FAMILIES,
    build_tiny_model,
    generate_documents,
    needs_gpu,
)

WORD_IDS = [[200, 201, 202], [300, 301]]
OBJECTIVE = ClassificationObjective(WORD_IDS)
TRIGGERS = [150, 151]


def build_frozen_model(family="bert", device="cpu", precision="fp32") -> FrozenModel:
    source = ModelSource.find(build_tiny_model(family), None)
    handle = ModelHandle.prepare(source, "tiny", ProbeConfig(device=device), keep_model=True)
    return FrozenModel(handle, precision)


def build_examples(model, count, template="{text} [T] [P] [T] .", seed=0, max_words=6) -> LabeledExamples:
    rows = [{"text": text} for text in generate_documents(seed, count, max_words)]
    return LabeledExamples(TriggerTemplate(template).encode(rows, model.tokenizer, 32), np.arange(count) % 2)


def build_solvable_task(template, triggers, count):
    """Return a model, and class-balanced examples whose labels are its predictions with `triggers`."""
    model = build_frozen_model()
    examples = build_examples(model, count, template, max_words=3)
    margins = compute_reference_log_probabilities(model.module, examples, triggers).diff()[:, 0]
    threshold = margins[margins > margins.median()].min() / 2 + margins.median() / 2
    model.module.get_output_embeddings().bias[WORD_IDS[1]] -= threshold
    return model, LabeledExamples(examples.inputs, (margins > threshold).long().numpy())


def build_search(model, train, held_out, seed=0, **overrides):
    defaults = {"iterations": 6, "candidates": 5, "batch_size": 6, "batches": 2}
    return TriggerSearch(
        model=model,
        objective=OBJECTIVE,
        train=train,
        held_out=held_out,
        is_candidate=model.is_regular_token,
        settings=SearchSettings(**defaults | overrides),
        seed=seed,
    )


def compute_reference_logits(module, encoded, triggers):
    return module(torch.tensor([encoded.build_prompt(triggers).ids])).logits[0, encoded.mask_position]


def compute_reference_log_probabilities(module, examples, triggers):
    """Return log-probabilities [examples, classes], with one forward pass for each example."""
    rows = []
    for encoded in examples.inputs:
        probabilities = compute_reference_logits(module, encoded, triggers).softmax(0)
        rows.append(torch.stack([probabilities[ids].sum().log() for ids in WORD_IDS]))
    return torch.stack(rows)


def compute_reference_loss(module, examples, triggers):
    log_probabilities = compute_reference_log_probabilities(module, examples, triggers)
    return -log_probabilities[range(len(examples)), examples.labels].mean()


def compute_reference_gradient(module, examples, triggers, position):
    embedded = []
    hook = module.get_input_embeddings().register_forward_hook(lambda _, __, output: embedded.append(output))
    gradients = torch.autograd.grad(compute_reference_loss(module, examples, triggers), embedded)
    hook.remove()
    return sum(
        gradient[0, examples.inputs[index].trigger_positions[position]]
        for index, gradient in enumerate(gradients)
    )


@pytest.mark.parametrize("family", [*OPTIMIZED_FAMILIES, "ernie"])
@torch.no_grad()
def test_trigger_gradient_matches_finite_differences(family):
    model = build_frozen_model(family)
    examples = build_examples(model, 5)
    assert not set(TRIGGERS) & {id_ for encoded in examples.inputs for id_ in encoded.ids}
    gradient = model.compute_trigger_gradient(TRIGGERS, examples, OBJECTIVE)
    module = build_tiny_model(family)[0].double()
    output_layer = module.get_output_embeddings()
    output_layer.weight = torch.nn.Parameter(output_layer.weight.clone())  # unties it from the input
    embeddings, generator = module.get_input_embeddings().weight, torch.manual_seed(0)
    for position, token_id in enumerate(TRIGGERS):
        direction, losses = torch.randn(embeddings.shape[1], generator=generator), []
        for step in (1e-3, -2e-3):
            embeddings[token_id] += step * direction
            losses.append(compute_reference_loss(module, examples, TRIGGERS))
        embeddings[token_id] += 1e-3 * direction
        expected = (losses[0] - losses[1]).item() / 2e-3
        assert (gradient[position] @ direction).item() == pytest.approx(expected, rel=0.01, abs=1e-3)


@pytest.mark.parametrize("family", ["bert", "albert", *REFERENCE_FAMILIES])
def test_hidden_states_reproduce_logits(family):
    model = build_frozen_model(family)
    prompts = [encoded.build_prompt(TRIGGERS) for encoded in build_examples(model, 6).inputs]
    states, embeddings, bias = model.compute_hidden_states(prompts)
    expected = torch.zeros(6, len(embeddings))
    for indices, logits in model.compute_logits(prompts, None):
        expected[indices] = logits
    torch.testing.assert_close(states @ embeddings.T + bias, expected, atol=1e-3, rtol=0)


def test_answer_scores_are_normalized_over_full_vocabulary():
    model = build_frozen_model()
    examples = LabeledExamples(build_examples(model, 4).inputs, np.array([200, 9, 300, 200]))
    expected = [
        compute_reference_logits(model.module, encoded, [5, 6]).log_softmax(0)[label].item()
        for encoded, label in zip(examples.inputs, examples.labels, strict=True)
    ]
    actual = model.score_triggers([[5, 6]], examples, AnswerTokenObjective())[0, :, 0]
    assert actual == pytest.approx(expected, abs=1e-3)


@needs_gpu
@pytest.mark.parametrize("family", ["bert", "modernbert", "ernie"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.2)])
def test_gpu_gradient_and_scores_match_cpu(family, precision, tolerance):
    cpu_model, gpu_model = build_frozen_model(family), build_frozen_model(family, "cuda", precision)
    examples = build_examples(cpu_model, 20)
    expected = cpu_model.compute_trigger_gradient(TRIGGERS, examples, OBJECTIVE)
    actual = gpu_model.compute_trigger_gradient(TRIGGERS, examples, OBJECTIVE).cpu()
    assert (actual - expected).norm() < tolerance * expected.norm()
    expected_scores = cpu_model.score_triggers([TRIGGERS], examples, OBJECTIVE)[..., 1]
    actual_scores = gpu_model.score_triggers([TRIGGERS], examples, OBJECTIVE)[..., 1]
    assert actual_scores == pytest.approx(expected_scores, abs=tolerance)


def test_fit_logistic_matches_scipy_optimum():
    states, labels = np.random.default_rng(0).normal(3, 2, (60, 4)), np.arange(60) % 3
    states[:, 0] += labels
    scale = (states - states.mean(0)).std()

    def compute_loss(parameters):
        weights, bias = parameters[:12].reshape(3, 4), parameters[12:]
        logits = (states - states.mean(0)) / scale @ weights.T + bias
        return -log_softmax(logits, 1)[range(60), labels].mean() + 0.3 * (weights**2).sum()

    expected = minimize(compute_loss, np.zeros(15), tol=1e-10).x[:12].reshape(3, 4) / scale
    actual = fit_logistic(torch.tensor(states), torch.tensor(labels), 3, 0.3).numpy()
    assert actual == pytest.approx(expected, abs=1e-4)


def test_label_words_discriminate_their_class():
    model = build_frozen_model()
    inputs = build_examples(model, 60).inputs
    states, embeddings, _ = model.compute_hidden_states(
        [encoded.build_prompt(TRIGGERS) for encoded in inputs]
    )
    is_positive = states[:, 0] > states[:, 0].median()
    word_ids = find_label_words(model, TRIGGERS, LabeledExamples(inputs, is_positive.long().numpy()), seed=0)
    logit_differences = embeddings @ (states[is_positive].mean(0) - states[~is_positive].mean(0))
    assert [len(ids) for ids in word_ids] == [3, 3]
    assert (logit_differences[word_ids[1]] > logit_differences.quantile(0.9)).all()
    assert (logit_differences[word_ids[0]] < logit_differences.quantile(0.1)).all()


def test_label_words_avoid_large_class_bias(monkeypatch):
    model = build_frozen_model()
    biased_ids, unbiased_ids = [[200], [201]], [[300], [301]]
    output_layer = model.module.get_output_embeddings()
    output_layer.weight[301] = output_layer.weight[300]
    output_layer.bias[200] += 30
    proposals = iter([biased_ids] * 3 + [unbiased_ids] + [biased_ids] * 3)
    monkeypatch.setattr(label_word_search, "_select_top_words", lambda *_: next(proposals))
    assert find_label_words(model, TRIGGERS, build_examples(model, 20), seed=0) == unbiased_ids


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_exact_search_matches_original_algorithm(seed):
    model, train = build_solvable_task("{text} [T] [P] [T] .", TRIGGERS, 30)
    module = copy.deepcopy(model.module).requires_grad_()
    triggers, actual = [model.tokenizer.mask_token_id] * 2, []
    search = build_search(model, train, build_examples(model, 9, seed=1), seed, exact=True)
    search.run(SearchState(triggers=triggers), np.inf, lambda state: actual.append(state.triggers))

    def count_correct(examples, triggers):
        predictions = compute_reference_log_probabilities(module, examples, triggers).argmax(1).numpy()
        return (predictions == examples.labels).sum()

    expected = [triggers]
    for iteration in range(6):
        rng = create_rng(seed, RandomStream.CANDIDATES, iteration)
        position = rng.choice(2)
        scoring_sample = train.select(rng.permutation(30)[:12])
        gradient_sample = train.select(
            create_rng(seed, RandomStream.GRADIENT, iteration).permutation(30)[:12]
        )
        gradient = compute_reference_gradient(module, gradient_sample, triggers, position)
        ranking = (module.get_input_embeddings().weight @ gradient).argsort().tolist()
        top_ids = [id_ for id_ in ranking if model.is_regular_token[id_]][:5]
        trigger_sets = [triggers] + [
            [*triggers[:position], id_, *triggers[position + 1 :]] for id_ in top_ids
        ]
        triggers = trigger_sets[np.argmax([count_correct(scoring_sample, ids) for ids in trigger_sets])]
        expected.append(triggers)
    assert actual == expected
    assert actual[-1] != actual[0]


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_search_recovers_known_trigger(exact):
    model, examples = build_solvable_task("{text} [T] [P]", [123], 160)
    search = build_search(model, examples, examples, iterations=8, candidates=30, batch_size=80, exact=exact)
    search.is_candidate = np.isin(np.arange(len(model.is_regular_token)), range(100, 140))
    state = SearchState(triggers=[model.tokenizer.mask_token_id])
    search.run(state, np.inf, lambda _: None)
    assert state.history[0]["held_out"] < 0.9
    assert (state.best["triggers"], state.best["held_out"]) == ([123], 1)
