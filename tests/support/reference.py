"""Naive implementations of LAMA, PMI and statement scoring, which share no code with factlab."""

import itertools
import json

import numpy as np
import torch


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@torch.no_grad()
def compute_mask_logits(model, tokenizer, text):
    inputs = tokenizer(text.replace("[MASK]", tokenizer.mask_token), return_tensors="pt")
    return model(**inputs).logits[0, inputs["input_ids"][0].tolist().index(tokenizer.mask_token_id)]


def find_single_token(tokenizer, word):
    ids = tokenizer.encode(" " + word, add_special_tokens=False)
    return ids[0] if len(ids) == 1 and ids[0] != tokenizer.unk_token_id else None


def compute_lama_ranks(model, tokenizer, facts, template, words):
    """Return (rank, filtered rank) for each fact that is scored."""
    candidates = {find_single_token(tokenizer, word) for word in words} - {None}
    ranks = []
    for fact in facts:
        answer = find_single_token(tokenizer, fact["obj_label"])
        if answer not in candidates:
            continue
        text = template.replace("[X]", fact["sub_label"]).replace("[Y]", "[MASK]")
        logits = compute_mask_logits(model, tokenizer, text).tolist()
        ahead = {token for token in candidates - {answer} if logits[token] >= logits[answer]}
        true = {
            find_single_token(tokenizer, other["obj_label"])
            for other in facts
            if other["sub_label"] == fact["sub_label"]
        }
        ranks.append((1 + len(ahead), 1 + len(ahead - true)))
    return ranks


def compute_paper_rank(model, tokenizer, sentence, answer, words):
    answers = [part.strip() for part in answer.lower().split(",")]
    top = compute_mask_logits(model, tokenizer, sentence).topk(30).indices.tolist()
    texts = [tokenizer.decode([token]).strip().lower() for token in top]
    ranked_texts = [text for text in texts if text in words or text in answers]
    return next((rank for rank, text in enumerate(ranked_texts, start=1) if text in answers), None)


def compute_dense_pmi(documents, size, window):
    cooccurrences = np.zeros((size, size))
    for ids in documents:
        for i, j in itertools.permutations(range(len(ids)), 2):
            cooccurrences[ids[i], ids[j]] += abs(i - j) <= window
    marginals = cooccurrences.sum(axis=1)
    with np.errstate(all="ignore"):
        return np.where(
            cooccurrences > 0, np.log(cooccurrences * cooccurrences.sum() / np.outer(marginals, marginals)), 0
        )


def compute_dense_relevance(documents, size, window, segment):
    pmi, totals, counts = compute_dense_pmi(documents, size, window), np.zeros(size), np.zeros(size, int)
    for ids in documents:
        for start in range(0, len(ids), segment):
            part = ids[start : start + segment]
            for i, token in enumerate(part):
                totals[token] += pmi[token, part[:i] + part[i + 1 :]].sum()
                counts[token] += 1
    return counts, totals / np.maximum(counts, 1)


@torch.no_grad()
def score_statement(model, tokenizer, before, answer, after, scoring):
    """Score one statement, with one forward pass for each masked token."""
    text = before + answer + after
    if scoring == "log-likelihood":
        start = model.config.bos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        ids = torch.tensor([[start, *tokenizer.encode(text, add_special_tokens=False)]])
        return -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    if scoring == "span" and model.config.model_type == "t5":
        source = tokenizer(f"{before.rstrip()}<extra_id_0>{after}", return_tensors="pt")["input_ids"]
        labels = tokenizer(f"<extra_id_0> {answer}<extra_id_1>", return_tensors="pt")["input_ids"][:, :-1]
        return (
            model(source, labels=labels)
            .logits.log_softmax(2)
            .gather(2, labels[..., None])[0, 1:]
            .sum()
            .item()
        )
    if scoring == "span":
        source, labels = (
            tokenizer(sequence, return_tensors="pt")["input_ids"]
            for sequence in (f"{before}<mask>{after}", text)
        )
        start = source[0].tolist().index(tokenizer.mask_token_id)
        return (
            model(source, labels=labels)
            .logits.log_softmax(2)
            .gather(2, labels[..., None])[0, start:]
            .sum()
            .item()
        )
    encoded = tokenizer(text)
    ids, words = encoded["input_ids"], encoded.word_ids()
    if scoring == "masks":
        start = len(tokenizer.encode(before.rstrip())) - 1
        masked_positions = range(start, start + len(tokenizer.encode(" " + answer, add_special_tokens=False)))
        masks = dict.fromkeys(masked_positions, masked_positions)
    else:
        masks = {
            position: [
                other
                for other in range(position, len(ids))
                if other == position or (scoring == "within-word" and words[other] == word)
            ]
            for position, word in enumerate(words)
            if word is not None
        }
    values = []
    for position, masked_positions in masks.items():
        masked = [
            tokenizer.mask_token_id if index in masked_positions else id_ for index, id_ in enumerate(ids)
        ]
        values.append(model(torch.tensor([masked])).logits[0, position].log_softmax(0)[ids[position]].item())
    return np.mean(values) if scoring == "masks" else sum(values)
