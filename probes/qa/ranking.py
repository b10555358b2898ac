"""A masked model's answers on PopQA: the best of all objects of the question's relation."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np
from scipy.special import softmax

from ...core.scoring import Scorer
from ...core.terminal import ProgressCallback
from ...core.tokenization.cloze import MASK
from .answering import TOO_LONG_REASON, QaAnswer
from .data import QaData, QaRequest
from .matching import MatchRule, match_option


class RankingAnswerer:
    """Ranks by the mean log-probability of an option's tokens, all masked at once."""

    shard_size = 256

    def __init__(self, data: QaData, scorer: Scorer) -> None:
        self.match: MatchRule = match_option
        self._protocol = data.protocol
        self._scorer = scorer
        objects = defaultdict(set)
        for question in data.source.questions:
            objects[question.group].add(question.shown_answer)
        # An option without tokens, or one that fills the context, would invalidate every question.
        self._options = {
            relation: sorted(
                name for name in names if 0 < len(scorer.encode_option(name)) < scorer.max_tokens // 2
            )
            for relation, names in objects.items()
        }

    def answer(self, requests: Sequence[QaRequest], on_progress: ProgressCallback) -> list[QaAnswer]:
        answers = []
        for relation, group in groupby((request.question for request in requests), lambda row: row.group):
            questions, options = list(group), self._options[relation]
            clozes = [
                (f"{self._protocol.format_prompt(question.question, [])} ", ".") for question in questions
            ]
            all_scores = self._scorer.scores(clozes, options)
            for question, cloze, scores in zip(questions, clozes, all_scores, strict=True):
                if not options or not np.isfinite(scores).all():
                    answers.append(QaAnswer(MASK.join(cloze), skipped=TOO_LONG_REASON))
                    continue
                # Among tied options, a wrong one is predicted.
                index = min(
                    np.flatnonzero(scores == scores.max()),
                    key=lambda index: match_option(options[index], question.answers),
                )
                answers.append(
                    QaAnswer(MASK.join(cloze), options[index], float(softmax(scores)[index]), "ranked")
                )
            on_progress(len(questions))
        return answers
