"""Tokenizes documents by looking up their pieces in a hash table, so that each piece is encoded once."""

from collections.abc import Iterator, Sequence

import numpy as np
from numba import njit

from ..tokenization.text_tokenizer import TextTokenizer
from .pieces import PieceTokenizer
from .split_points import AFTER_ALPHANUMERIC, ALWAYS, NEVER, find_split_points

# Together these limit the encoder to about 150 MB. The table is emptied when it is full.
MAX_ENTRIES = 2**21
MAX_STORED_IDS = 2**23
MAX_KEY_BYTES = 48  # a longer piece is unlikely to recur
# The limits of one call of `_look_up_pieces`.
CHUNK_PIECES = 2**20
CHUNK_NEW_PIECES = 2**14
CHUNK_NEW_BYTES = 2**19


class PieceEncoder:
    """Produces the same ids as the tokenizer. A piece is the text between two split points."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self.dtype = np.dtype(np.uint16 if len(tokenizer.tokens) <= 2**16 else np.uint32)
        self._tokenizer = PieceTokenizer(tokenizer)
        self._split_points = find_split_points(tokenizer)
        self._slots = np.zeros(2 * MAX_ENTRIES, np.int32)  # a 1-based entry number, or 0 if empty
        self._keys = np.empty(MAX_ENTRIES * (MAX_KEY_BYTES + 1), np.uint8)
        self._key_ends = np.zeros(MAX_ENTRIES + 1, np.int32)
        self._ids = np.empty(MAX_STORED_IDS, self.dtype)
        self._id_ends = np.zeros(MAX_ENTRIES + 1, np.int64)
        self._entry_count = 0
        self._pieces = np.empty(CHUNK_PIECES, np.int32)
        self._new_spans = np.empty((CHUNK_NEW_PIECES, 4), np.int64)  # start, stop, is_first, is_last

    def encode(self, documents: Sequence[bytes]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield chunks of token ids, each with the offsets at which documents end in it.

        Args:
            documents: UTF-8 texts, none of them empty.
        """
        data = b"".join(documents)
        document_offsets = np.cumsum([0, *map(len, documents)])
        position = 0
        while position < len(data):
            if (
                self._entry_count + len(self._new_spans) > MAX_ENTRIES
                or self._id_ends[self._entry_count] > MAX_STORED_IDS // 2
            ):
                self._slots[:] = 0
                self._entry_count = 0
            table = self._slots, self._keys, self._key_ends, self._entry_count
            position, piece_count, new_count = _look_up_pieces(
                np.frombuffer(data, np.uint8),
                document_offsets,
                position,
                self._split_points.rules,
                self._split_points.is_word_end,
                *table,
                self._pieces,
                self._new_spans,
            )
            self._add_pieces(data, self._new_spans[:new_count])
            yield _gather_ids(self._pieces[:piece_count], self._ids, self._id_ends)

    def _add_pieces(self, data: bytes, spans: np.ndarray) -> None:
        starts, stops, is_first, is_last = spans.T
        pieces = [
            data[start:stop].decode() for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
        ]
        ids, lengths = self._tokenizer.encode(pieces, is_first > 0, is_last > 0)
        id_count = self._id_ends[self._entry_count]
        if id_count + len(ids) > len(self._ids):
            self._ids = np.resize(self._ids, id_count + len(ids))
        self._ids[id_count : id_count + len(ids)] = ids
        self._id_ends[self._entry_count + 1 :][: len(pieces)] = id_count + lengths.cumsum()
        self._entry_count += len(pieces)


@njit(cache=True, nogil=True)
def _look_up_pieces(
    data: np.ndarray,
    document_offsets: np.ndarray,
    position: int,
    split_rules: np.ndarray,
    is_word_end: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    key_ends: np.ndarray,
    entry_count: int,
    pieces: np.ndarray,
    new_spans: np.ndarray,
) -> tuple[int, int, int]:
    """Split `data` from `position` on, until `pieces` or `new_spans` is full.

    `pieces` gets each piece's entry, negated at the end of a document. `new_spans` gets the pieces that were
    not in the table. Returns the position reached, and the number of rows written to each.
    """
    document = piece_count = new_count = new_bytes = 0
    while (
        position < len(data)
        and piece_count < len(pieces)
        and new_count < len(new_spans)
        and new_bytes < CHUNK_NEW_BYTES
    ):
        while document_offsets[document + 1] <= position:
            document += 1
        start, end = position, document_offsets[document + 1]
        is_first = position == document_offsets[document]
        hash_value = int(is_first)
        while True:
            hash_value = (hash_value ^ data[position]) * 0x100000001B3  # FNV-1a
            position += 1
            if position == end:
                break
            rule = split_rules[data[position]]
            if rule == NEVER:
                continue
            last_code = int(data[position - 1])
            if rule == AFTER_ALPHANUMERIC:
                if 48 <= last_code <= 57 or 97 <= last_code | 32 <= 122:
                    break
                continue
            if last_code >= 0x80 and rule != ALWAYS:  # decode UTF-8; a four-byte character ends no word
                middle_byte = int(data[position - 2])
                if middle_byte >= 0xC0:
                    last_code = (middle_byte & 31) << 6 | last_code & 63
                else:
                    first_byte = int(data[position - 3])
                    last_code = (
                        (first_byte & 15) << 12 | (middle_byte & 63) << 6 | last_code & 63
                        if first_byte >= 0xE0
                        else 0
                    )
            if rule == ALWAYS or is_word_end[last_code]:
                break
        length, entry = position - start, 0
        slot = ((hash_value ^ hash_value >> 29) * 0x2545F4914F6CDD1D >> 32) & (len(slots) - 1)
        while length <= MAX_KEY_BYTES and slots[slot] and not entry:
            key_start = key_ends[slots[slot] - 1]
            is_match = key_ends[slots[slot]] - key_start == length + 1 and keys[key_start] == is_first
            offset = 0
            while is_match and offset < length:
                is_match = keys[key_start + 1 + offset] == data[start + offset]
                offset += 1
            if is_match:
                entry = slots[slot]
            else:
                slot = (slot + 1) & (len(slots) - 1)
        if not entry:
            new_spans[new_count, 0] = start
            new_spans[new_count, 1] = position
            new_spans[new_count, 2] = is_first
            new_spans[new_count, 3] = position == end
            new_count += 1
            new_bytes += length
            entry = entry_count + new_count
            key_start = key_ends[entry] = key_ends[entry - 1]
            if length <= MAX_KEY_BYTES:
                slots[slot] = entry
                keys[key_start] = is_first
                key_ends[entry] = key_start + 1 + length
                for offset in range(length):
                    keys[key_start + 1 + offset] = data[start + offset]
        pieces[piece_count] = -entry if position == end else entry
        piece_count += 1
    return position, piece_count, new_count


@njit(cache=True, nogil=True)
def _gather_ids(pieces: np.ndarray, ids: np.ndarray, id_ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the token ids of `pieces`, and the offsets at which documents end."""
    token_count = document_count = 0
    for piece in pieces:
        token_count += id_ends[abs(piece)] - id_ends[abs(piece) - 1]
        document_count += piece < 0
    tokens, document_ends = np.empty(token_count, ids.dtype), np.empty(document_count, np.int64)
    token_count = document_count = 0
    for piece in pieces:
        for index in range(id_ends[abs(piece) - 1], id_ends[abs(piece)]):
            tokens[token_count] = ids[index]
            token_count += 1
        if piece < 0:
            document_ends[document_count] = token_count
            document_count += 1
    return tokens, document_ends
