"""The stage that fits an autoencoder without pretrained weights, through the same loop."""

import torch

from ...utils.config.specs import build
from ...utils.files import replacing, sync
from ...utils.interfaces.data import Dataset, all_buckets
from ...utils.seeding import derive_seed, seed_globally
from ...utils.weights import write_checked
from ..checkpoint.side import Side
from ..checkpoint.stored import for_saving
from ..data.loader import MicroBatches
from ..data.order import SampleOrder
from ..data.rejects import Rejects
from ..distributed.world import World
from ..mirror.records import FITTED
from .assembly import Parts
from .encoders import Encoders
from .networks import find_networks
from .plan import Stage, on_shortest_clips
from .wiring import build_trainer

CALIBRATION_BATCHES = 32


def fit_auto_encoder(
    stage: Stage, encoders: Encoders, dataset: Dataset, rejects: Rejects, world: World
) -> bool:
    """Give the autoencoder among `encoders` its weights. False if a signal stopped the fit."""
    fitted, seed = stage.folder / FITTED, derive_seed(stage.seed, "scale")
    with encoders.thawed("auto_encoder") as auto_encoder:
        stage = on_shortest_clips(stage, auto_encoder.temporal_compression)
        task = build("task", stage.recipe.task, auto_encoder=auto_encoder, buckets=all_buckets(stage.data))
        parts = Parts(task, find_networks(task, stage.recipe, ()), Encoders({}, {}))
        world.on_main(lambda: stage.folder.mkdir(exist_ok=True))
        trainer = build_trainer(stage, world, parts, {"train": dataset}, rejects)
        trainer.run()
        if trainer.stopping:
            return False

        def calibrate() -> None:
            source = MicroBatches(dataset, SampleOrder(dataset, stage.slots, seed))
            batches = [source[g].on(world.device) for g in range(CALIBRATION_BATCHES)]
            seed_globally(seed, world.device)
            with torch.no_grad():
                task.calibrate(batches)
            with replacing(fitted) as temporary:
                write_checked(temporary, for_saving(auto_encoder.state_dict()))
                sync(temporary)

        world.on_main(calibrate)
    if stage.mirror:
        stage.mirror.share_fitted(Side(world))
    encoders.load({"auto_encoder": fitted})
    return True
