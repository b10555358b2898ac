"""The prompt, the stop strings and the match rule of each benchmark, as its named source defines them."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...core.tokenization.chat import ChatMessage, build_messages
from .matching import MatchRule, match_normalized, match_nq_open, match_popqa, match_triviaqa

type QaExample = tuple[str, str]  # a question and its answer


@dataclass(frozen=True, kw_only=True)
class QaProtocol:
    task: str
    dataset: str  # its score key
    name: str  # its source, as results record it
    instruction: str = ""
    query_format: str  # with {} for the question
    example_delimiter: str
    stop_strings: tuple[str, ...]
    skipped_prefix: str = ""  # removed from the start of a generation before the stop strings apply
    max_new_tokens: int
    example_count: int = 0
    match: MatchRule

    def format_prompt(self, question: str, examples: Sequence[QaExample]) -> str:
        shots = [f"{self.query_format.format(text)} {answer}" for text, answer in examples]
        return self.instruction + self.example_delimiter.join([*shots, self.query_format.format(question)])

    def format_messages(self, question: str, examples: Sequence[QaExample]) -> list[ChatMessage]:
        turns = [(self.query_format.format(text), answer) for text, answer in examples]
        return build_messages(self.instruction, turns, self.query_format.format(question))


POPQA = QaProtocol(
    task="popqa",
    dataset="PopQA",
    name="adaptive-retrieval",
    query_format="Q: {} A:",
    example_delimiter="\n\n",
    stop_strings=("\n",),
    skipped_prefix="\n\n",
    max_new_tokens=15,
    example_count=15,
    match=match_popqa,
)
NQ_OPEN = QaProtocol(
    task="nq-open",
    dataset="NQ-open",
    name="lm-evaluation-harness nq_open 4.0",
    instruction="Answer these questions:\n\n",
    query_format="Q: {}?\nA:",
    example_delimiter="\n",
    stop_strings=("\n", ".", ","),
    max_new_tokens=256,
    match=match_nq_open,
)
TRIVIAQA = QaProtocol(
    task="triviaqa",
    dataset="TriviaQA",
    name="lm-evaluation-harness triviaqa 3.0",
    query_format="Question: {}?\nAnswer:",  # the source adds "?" even to a question that has one
    example_delimiter="\n\n",
    stop_strings=("\n", ".", ","),
    max_new_tokens=256,
    match=match_triviaqa,
)
BENCHMARK_PROTOCOLS = (POPQA, NQ_OPEN, TRIVIAQA)

# It does not stop at a period or comma, which would make answers such as "St. Louis" unreachable.
FILE_PROTOCOL = QaProtocol(
    task="file",
    dataset="qa",
    name="factlab qa 1",
    instruction="Answer each question in as few words as possible.\n\n",
    query_format="Q: {}\nA:",
    example_delimiter="\n",
    stop_strings=("\n",),
    skipped_prefix="\n\n",
    max_new_tokens=32,
    match=match_normalized,
)
