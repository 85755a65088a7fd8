"""Morphological reinflection."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ...utils.errors import UserError
from ...utils.interfaces.data import Dataset
from ...utils.interfaces.training import Input, Ranks, Task, Trained
from ...utils.registry import TASK
from ...utils.text import read_text
from ..datasets.inflection.examples import Example, Word, vocabulary_of
from ..datasets.inflection.files import parse_inputs
from ..models.text.alphabet import END, PAD, UNKNOWN
from ..models.text.analogy import Analogy
from ..models.text.scorer import EditScorer

log = logging.getLogger(__name__)

PREDICT_BATCH = 64
SCORER_EVERY = 2  # it learns much sooner than the model

Chance = Annotated[float, Field(ge=0, lt=1)]


@TASK.register_class("inflection")
class InflectionTask(Task):
    """A batch is a list of examples. Evaluation gives `accuracy`, from 0 to 1, and the mean `edit_distance`.

    Args:
        beams: 1 decodes greedily.
        max_length: the most characters of one output.
        unseen_rate: the share of training examples in which a model that copies meets a character as unseen.
        analogy: above 0, a second network learns to inflect by analogy with the training examples, which
            checkpoints then keep. This is the weight of its log-probability beside the model's.
    """

    dataset_type = "InflectionDataset"
    fixed_calls = True

    def __init__(
        self,
        model: Any,
        device: torch.device,
        label_smoothing: Chance = 0.1,
        beams: PositiveInt = 1,
        max_length: PositiveInt = 100,
        unseen_rate: Chance = 0.03,
        analogy: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0,
    ) -> None:
        if not hasattr(model, "inflect"):
            raise UserError("model: the inflection task needs one like InflectionTransformer")
        self.model, self.device, self.label_smoothing = model, device, label_smoothing
        self.beams, self.max_length, self.unseen_rate = beams, max_length, unseen_rate
        self._reported: set[str] = set()
        self.analogy_weight = analogy
        self._analogy: Analogy | None = None
        if analogy:
            self.scorer = EditScorer(model.alphabet)
            self.loss_term_names = ("characters", "analogy")

    def named_networks(self) -> dict[str, Trained]:
        return {"scorer": Trained(self.scorer, every=SCORER_EVERY)} if self.analogy_weight else {}

    def check_data(self, dataset: Dataset) -> None:
        """The analogies are drawn from this data set, also where a checkpoint has those of an earlier one."""
        if self.analogy_weight:
            self._analogy = Analogy.of(dataset, self.model.alphabet, self.device)

    def state_dict(self) -> dict[str, str] | None:
        return {"examples": self._analogy.to_json()} if self._analogy else None

    def load_state_dict(self, state: dict[str, str]) -> None:
        if self.analogy_weight and not self._analogy:
            self._analogy = Analogy.from_json(state["examples"], self.model.alphabet, self.device)

    def weight(self, batch: Sequence[Example]) -> float:
        return sum(len(example.target) + 1 for example in batch)

    def loss(self, model: nn.Module, batch: Sequence[Example], step: int = 0) -> Tensor | dict[str, Tensor]:
        disguise = self.unseen_rate if model.training and self.model.copy else 0.0
        loss = self._losses(model, batch, disguise, self.label_smoothing).sum() / self.weight(batch)
        if not self._analogy:
            return loss
        if model.training and step % SCORER_EVERY:
            return {"characters": loss}
        return {"characters": loss, "analogy": self._analogy.loss(self.scorer, batch) / self.weight(batch)}

    def _losses(self, model: Any, batch: Sequence[Example], disguise: float, smoothing: float) -> Tensor:
        """The cross-entropy of each character: `[batch, length]`."""
        alphabet = self.model.alphabet
        source, target, _ = alphabet.encode(batch, self.device, disguise)
        scores, wanted = model(source, target[:, :-1]), target[:, 1:]
        wanted = wanted.masked_fill(wanted >= scores.shape[2], UNKNOWN)  # a model that cannot copy
        right, spread = scores.gather(2, wanted[..., None])[..., 0], scores[..., END : alphabet.size].mean(2)
        return (-torch.lerp(right, spread, smoothing)).masked_fill(wanted == PAD, 0)

    @torch.no_grad()
    def _inflect(self, model: Any, examples: Sequence[Example], beams: int) -> list[Word]:
        """Of the model's own form and those that analogy proposes, the likeliest by both networks."""
        words: list[Word] = list(model.inflect(examples, beams, self.max_length))
        proposals = self._analogy.propose(self.scorer, examples) if self._analogy else {}
        rivals = []
        for place, proposed in proposals.items():
            others = [f for f in proposed.likeliest() if f != words[place] and len(f) <= self.max_length]
            rivals += [(place, form) for form in (words[place], *others) if others]
        if rivals:
            written = [replace(examples[place], target=form) for place, form in rivals]
            best: dict[int, float] = {}
            for (place, form), loss in zip(
                rivals, self._losses(model, written, 0, 0).sum(1).tolist(), strict=True
            ):
                score = self.analogy_weight * proposals[place].log_chance(form) - loss
                if place not in best or score > best[place]:
                    words[place], best[place] = form, score
        return words

    def evaluate(self, model: Any, batches: Iterable[Sequence[Example]], world: Ranks) -> dict[str, float]:
        from rapidfuzz.distance import Levenshtein

        mine, unseen = [], set[str]()
        for batch in batches:
            words = self._inflect(model, batch, self.beams)
            mine += [Levenshtein.distance(w, example.target) for w, example in zip(words, batch, strict=True)]
            found = vocabulary_of(batch)
            unseen.update(
                name for kind in found for name in found[kind] if name not in model.vocabulary[kind]
            )
        distances = [distance for found in world.gather(mine) for distance in found]
        if new := sorted(set[str]().union(*world.gather(unseen)) - self._reported):
            log.warning("Held-out characters or tags that training never saw: %s", " ".join(map(repr, new)))
            self._reported.update(new)
        return {
            "accuracy": distances.count(0) / len(distances),
            "edit_distance": sum(distances) / len(distances),
        }

    def inputs(self, source: str | Path) -> list[Input]:
        """The lines of a file. A text that holds a tab or a tag in brackets is such lines itself."""
        if isinstance(source, str) and not os.path.lexists(source) and ("\t" in source or "<" in source):
            rows = parse_inputs(source, "the input")
        else:
            rows = parse_inputs(read_text(Path(source)), str(source))
        return [Input(row.line.text.strip(), row) for row in rows]

    def predict(self, model: Any, inputs: Sequence[Input], beams: int | None = None) -> Iterator[str]:
        for start in range(0, len(inputs), PREDICT_BATCH):
            rows = [row for _, row in inputs[start : start + PREDICT_BATCH]]
            examples = [self._as_trained(row.example) for row in rows]
            words = self._inflect(model, examples, beams or self.beams)
            for (line, _), example, word in zip(rows, examples, words, strict=True):
                for remark in self._remarks(example, word):
                    log.warning("%s: %s", line.place, remark)
                yield example.separator.join(word)

    def _as_trained(self, example: Example) -> Example:
        """With its accents composed or decomposed, if only then are all its characters known."""
        known = self.model.alphabet.characters
        if example.separator or all(character in known for character in example.characters):
            return example
        (form,) = example.sources
        spellings = (unicodedata.normalize(kind, "".join(form.characters)) for kind in ("NFC", "NFD"))
        spelling = next((text for text in spellings if all(c in known for c in text)), form.characters)
        return Example((form._replace(characters=tuple(spelling)),))

    def _remarks(self, example: Example, word: Word) -> Iterator[str]:
        alphabet = self.model.alphabet
        for character in dict.fromkeys(c for c in example.characters if c not in alphabet.characters):
            copied = word.count(character) >= max(
                form.characters.count(character) for form in example.sources
            )
            fate = "is copied" if copied else "is missing from the output"
            yield f"the character {character!r} was never seen in training, and {fate}"
        for tag in dict.fromkeys(tag for tag in example.tags if tag not in alphabet.tags):
            yield f"the tag {tag!r} was never seen in training, and is ignored"
        if len(word) >= self.max_length:
            yield f"the output is cut at {self.max_length} characters (task.max_length)"
