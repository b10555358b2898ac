"""The most probable token and its log-probability, without an fp32 product over the vocabulary."""

import torch
from torch import Tensor

from ..nn.log_softmax import MixedPrecisionLogSoftmax, compute_row_log_sum_exp

_CANDIDATE_COUNT = 4
_GROUP_COLUMNS = 64


class GreedyHead(MixedPrecisionLogSoftmax):
    """Finds the largest logits in the blocks' precision, and decides among them in fp32."""

    def select_tokens(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Map `states` [rows, width] to the token ids [rows] and their log-probabilities, on the device."""
        top_logits, top_ids, log_sums = [], [], []
        offset = 0
        for chunk_logits in self.compute_rounded_logits(states):
            values, columns = _find_largest(chunk_logits)
            top_logits.append(values)
            top_ids.append(columns + offset)
            offset += chunk_logits.shape[1]
            log_sums.append(compute_row_log_sum_exp(chunk_logits))
        rounded_logits, indices = torch.cat(top_logits, 1).topk(min(_CANDIDATE_COUNT, offset))
        candidate_ids = torch.cat(top_ids, 1).gather(1, indices).sort(1).values  # a tie goes to the lowest id
        logits = self.compute_exact_logits(states[:, None], candidate_ids)
        best_logits, best_indices = logits.max(1)
        # The candidates' exact terms replace their rounded ones in the partition function.
        log_partitions = torch.stack(log_sums).logsumexp(0)
        other_fractions = -(rounded_logits.logsumexp(1) - log_partitions).clamp(max=0).expm1()
        log_partitions = torch.logaddexp(logits.logsumexp(1), log_partitions + other_fractions.log())
        return candidate_ids.gather(1, best_indices[:, None])[:, 0], best_logits - log_partitions

    def predict_tokens(self, states: Tensor) -> list[tuple[int, float]]:
        """Return the results of `select_tokens` on the host, with one synchronization."""
        pairs = torch.stack(self.select_tokens(states), 1).tolist()  # fp32 holds ids up to 2**24 exactly
        return [(int(token_id), value) for token_id, value in pairs]


def _find_largest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return `logits.topk(_CANDIDATE_COUNT)`. Maxima of groups are vectorized on a CPU, unlike `topk`."""
    group_count, remainder = divmod(logits.shape[1], _GROUP_COLUMNS)
    if not logits.is_cpu or remainder or group_count < _CANDIDATE_COUNT:
        return logits.topk(min(_CANDIDATE_COUNT, logits.shape[1]))
    groups = logits.unflatten(1, (group_count, _GROUP_COLUMNS)).amax(2).topk(_CANDIDATE_COUNT).indices
    columns = (groups[:, :, None] * _GROUP_COLUMNS + torch.arange(_GROUP_COLUMNS, device="cpu")).flatten(1)
    values, indices = logits.gather(1, columns).topk(_CANDIDATE_COUNT)
    return values, columns.gather(1, indices)
