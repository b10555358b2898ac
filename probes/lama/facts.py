"""The reader of one relation's file of facts."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...core.errors import InputError
from ...core.io.limits import enforce_limits
from ..facts.json_rows import JsonRow, read_json_rows
from .official import SENTENCE_DATASETS


@dataclass(frozen=True, slots=True, kw_only=True)
class Fact:
    """One row of a relation. The field names are hashed into `data_sha256`, and so into result keys."""

    subject: str  # empty if the data has none
    object: str
    predicate: str  # ConceptNet's; empty elsewhere
    sentences: tuple[str, ...]  # with [MASK] for the object; for T-REx, the first evidence
    object_in_sentence: str  # T-REx's evidences may spell the object differently
    rejected: bool  # by a majority of Google-RE's raters

    @property
    def character_count(self) -> int:
        return sum(map(len, (self.subject, self.object, *self.sentences)))


class FactFile(NamedTuple):
    """Each list has an entry for each row."""

    facts: list[Fact]
    lines: list[int]
    uuids: list[str]  # ConceptNet's; empty elsewhere
    is_copy: list[bool]  # whether it duplicates the primary row with the same uuid


def read_facts(path: Path, dataset: str) -> FactFile:
    """Read one relation's file.

    The official ConceptNet file has each fact twice, first with `sub` and then with `sub_label`. LAMA's
    reference code scores the second.
    """
    facts, lines, uuids = [], [], []
    primary_rows: dict[str, tuple[bool, int]] = {}  # by uuid: (lacks `sub_label`, row index)
    parsed_rows = ((row, _parse_fact(row, dataset)) for row in read_json_rows(path))
    for index, (row, fact) in enumerate(
        enforce_limits(path, parsed_rows, lambda pair: pair[1].character_count)
    ):
        uuid = row.get_text("uuid", required=False) if dataset == "ConceptNet" else ""
        facts.append(fact)
        lines.append(row.line)
        uuids.append(uuid)
        if uuid:
            priority = not row.get_text("sub_label", required=False), index
            primary_rows[uuid] = min(primary_rows.get(uuid, priority), priority)
    if not facts:
        raise InputError(f"{path} is empty. Restore it, or delete it to exclude that relation.")
    is_copy = [bool(uuid) and primary_rows[uuid][1] != index for index, uuid in enumerate(uuids)]
    return FactFile(facts, lines, uuids, is_copy)


def _parse_fact(row: JsonRow, dataset: str) -> Fact:
    predicate = ""
    if dataset == "ConceptNet":
        subject = row.get_text("sub_label", "sub", required=False)
        object_ = row.get_text("obj_label", "obj")
        predicate = row.get_text("pred", required=False)
    else:
        subject = "" if dataset in SENTENCE_DATASETS else row.get_text("sub_label")  # Squad's is "Squad"
        object_ = row.get_text("obj_label")
    sentences, object_in_sentence = row.get_texts("masked_sentences"), object_
    if dataset == "TREx":
        for evidence in row.get_rows("evidences", limit=1):
            sentences = evidence.get_texts("masked_sentence")
            object_in_sentence = evidence.get_text("obj_surface", required=False) or object_
    votes = [vote.get_text("judgment", required=False).lower() == "yes" for vote in row.get_rows("judgments")]
    return Fact(
        subject=subject,
        object=object_,
        predicate=predicate,
        sentences=sentences,
        object_in_sentence=object_in_sentence,
        rejected=votes.count(False) > votes.count(True),
    )
