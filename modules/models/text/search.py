"""Batched beam search. With one beam it is greedy decoding."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ....utils.finite import note_unless

#: Given the tokens so far, `[rows, length]`, and for each row the row of the last call that it continues
#: (at first, its item), the log-probabilities of the next token: `[rows, vocabulary]`.
Step = Callable[[Tensor, Tensor], Tensor]


def beam_search(
    step: Step, start: Tensor, end: int, beams: int, max_length: int, length_penalty: float = 0.0
) -> list[list[int]]:
    """The best continuation of each row of `start`, without its `end`, and cut at `max_length` tokens.

    Hypotheses rank by log-probability over `length ** length_penalty`. An item leaves the batch as soon as
    no open hypothesis ranks above its best finished one, so its result does not depend on the others.
    """
    count, given = start.shape
    items = parents = torch.arange(count, device=start.device)
    tokens, scores = start, torch.zeros(count, 1, device=start.device)
    best = torch.full((count,), -math.inf, device=start.device)
    results: list[list[int]] = [[] for _ in range(count)]

    for length in range(1, max_length + 1):
        width, scale = scores.shape[1], length**length_penalty
        totals = scores[..., None] + step(tokens, parents).float().unflatten(0, scores.shape)
        note_unless(~totals.isnan(), "scores")
        kept = min(beams, totals[0].numel())
        first_rows = width * torch.arange(len(items), device=start.device)

        # An end counts only where it is among the best continuations.
        ending, beam = totals[..., end].max(1)
        ending = ending.masked_fill(ending < totals.flatten(1).topk(kept).values[:, -1], -math.inf) / scale
        better = ending > best[items]
        for item, row in zip(
            items[better].tolist(), tokens[(first_rows + beam)[better]].tolist(), strict=True
        ):
            results[item] = row[given:]
        best[items] = torch.maximum(best[items], ending)

        totals[..., end] = -math.inf
        scores, choices = totals.flatten(1).topk(kept)
        still_open = scores[:, 0] / scale > best[items]
        items, scores, choices = items[still_open], scores[still_open], choices[still_open]
        parents = (first_rows[still_open, None] + choices // totals.shape[2]).flatten()
        tokens = torch.cat([tokens[parents], (choices % totals.shape[2]).view(-1, 1)], dim=1)
        if not len(items):
            break

    for item, row in zip(items.tolist(), tokens[:: scores.shape[1]].tolist(), strict=True):
        if best[item] == -math.inf:
            results[item] = row[given:]
    return results
