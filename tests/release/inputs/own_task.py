"""A task, a data set, a model and a hook that subclass nothing, and have every optional member."""

import numpy as np
import torch
from calls import noted
from torch import nn

from cineloom import DATASETS, ENGINE, HOOK, METRIC, MODEL, PRETRAIN, TASK, VISUAL
from cineloom.utils.errors import Unfit, Unreadable
from cineloom.utils.interfaces.data import Pool
from cineloom.utils.interfaces.training import Input, Start


@DATASETS.register_class()
class Words:
    def __init__(self):
        self.words = ["cab", "bad", "", "dab", "ace", "bead", "bed", "fee", "fad", "add"]

    def __len__(self):
        return len(self.words)

    def load(self, row, bucket, rng):
        if not (word := self.words[row]):
            raise Unreadable("empty")
        if len(word) != 3:
            raise Unfit("too long")
        return word[::-1] if rng.random() < 0.5 else word

    @noted
    def collate(self, samples):
        return torch.tensor([["abcdef".index(letter) for letter in word] for word in samples])

    @noted
    def name(self, row):
        return f"word {row}"

    @noted
    def fingerprint(self):
        return " ".join(self.words)

    @noted
    def pools(self, bucket):
        return [Pool(bucket, range(3), 3.0), Pool(bucket, range(3, len(self)), 1.0)]

    @noted
    def held_out(self, split):
        other = Words()
        other.words = ["ebb", "dad", "fab", "cad", "fed"]
        return other if split == "val" else None

    @noted
    def vocabulary(self):
        return {"letters": sorted(set("".join(self.words)))}

    @noted
    def describe(self):
        return f"{len(self)} words"

    @noted
    def close(self):
        pass


class CachedWords:
    """Reads through to `words`, and lacks nothing."""

    def __init__(self, words):
        self.words = words

    def __len__(self):
        return len(self.words)

    def load(self, row, bucket, rng):
        return self.words.load(row, bucket, rng)

    def collate(self, samples):
        return self.words.collate(samples)

    def name(self, row):
        return self.words.name(row)

    def pools(self, bucket):
        return self.words.pools(bucket)

    def fingerprint(self):
        return self.words.fingerprint()

    @noted
    def describe(self):
        return "nothing"

    @noted
    def examine(self, row):
        yield row

    @noted
    def is_complete(self, row):
        return row % 2 == 0

    @noted
    def missing(self, row):
        yield row


@MODEL.register_class()
class Speller(nn.Module):
    meta_init = True
    adjustable = ("dropout",)

    def __init__(self, vocabulary=None, dropout: float = 0.0):
        super().__init__()
        self.vocabulary = vocabulary
        size = len(vocabulary["letters"]) if vocabulary else 1
        self.embed, self.out = nn.Embedding(size, 5), nn.Linear(5, size)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Dropout(dropout)) for _ in range(2))

    @noted
    def repeated_blocks(self):
        return self.blocks

    def forward(self, letters):
        x = self.embed(letters)
        for block in self.blocks:
            x = x + block(x).tanh()
        return self.out(x)


@PRETRAIN.register_function()
def halve_output(model, has_weights):
    model.embed.requires_grad_(False)
    weights = {} if has_weights else {"out.bias": torch.linspace(-1, 1, 6)}
    return Start(weights=weights, gradient_factors={"out.weight": 0.5})


@TASK.register_class()
class Spelling:
    """Its loss depends on how many micro-batches it has seen, so a resume that lost its state shows."""

    dataset_type = "Words"
    fixed_shapes = True
    loss_part_names = ("doubled",)

    def __init__(self, model, buckets):
        self.model, self.buckets, self.seen = model, buckets, 0

    def loss(self, model, batch):
        self.seen += model.training
        losses = nn.functional.cross_entropy(model(batch[:, 0]), batch[:, 1], reduction="none")
        return losses * (1 + self.seen / 10)

    @noted
    def weight(self, batch):
        return 1 + float(batch.sum())

    @noted
    def loss_parts(self, model, batch):
        return {"doubled": 2 * self.loss(model, batch)}

    @noted
    def evaluate(self, model, batches, world):
        return {"words": sum(world.gather(sum(map(len, batches))))}

    @noted
    def clips_to_score(self, model, batch, bucket, seeds, wanted):
        return {"generated": model(batch)[:, :, None, None]}

    @noted
    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]

    @noted
    def can_cache(self, dataset):
        return isinstance(dataset, Words)

    @noted
    def cached(self, dataset, store):
        return CachedWords(dataset)

    @noted
    def encode(self, items):
        list(items)

    @noted
    def release(self):
        pass

    @noted
    def example_inputs(self, bucket, batch_size):
        return (torch.zeros(batch_size, dtype=torch.long),), {}

    def inputs(self, source):
        return [Input(letter, self.model.vocabulary["letters"].index(letter)) for letter in str(source)]

    def predict(self, model, inputs, beams=1):
        for _, letter in inputs:
            best = model(torch.tensor(letter)).topk(beams).indices
            yield "".join(self.model.vocabulary["letters"][index] for index in best)


@METRIC.register_class()
class Spread:
    label, best_mode, min_frames, min_samples = "logit_range", "max", 1, 2
    extractor, preprocessing = "logits", "flattened"

    def measure(self, generated):
        return generated.flatten(1)

    @noted
    def summarise(self, rows):
        return float(rows.max() - rows.min())


@VISUAL.register_class()
class Swatch:
    def __init__(self, task, prompts, examples, seed):
        self.examples = examples

    def __len__(self):
        return 1

    @noted
    def render(self, model, index):
        batch, bucket = self.examples(index)
        return np.full((1, 96, 96, 3), 40 * int(batch[0, 0]), np.uint8), bucket.fps, "the first letter"


@HOOK.register_class()
class Tally:
    def __init__(self):
        self.total = torch.zeros(())

    @noted
    def before_train(self, training):
        self.length = training.total_steps + training.cfg.train.steps + training.world.size

    def after_step(self, training):
        self.total += training.metrics["loss"]
        training.metrics |= {"total": self.total.item(), "length": self.length, "seen": training.task.seen}

    @noted
    def after_log(self, training, values):
        assert values["total"] > 0

    @noted
    def after_train(self, training):
        assert (training.run_dir / "checkpoints").is_dir()

    @noted
    def close(self):
        pass

    @noted
    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@ENGINE.register_function()
def count_words(cfg, world, times: int = 1):
    print(times * world.size * len(DATASETS.build(cfg.data.dataset)))
