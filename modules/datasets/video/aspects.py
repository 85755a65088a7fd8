"""Sorts rows into aspect buckets, by sizes from the listing or from an index kept with the run."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....utils.errors import Unreadable
from ....utils.files import replacing
from ....utils.interfaces.training import Ranks
from ....utils.logs import progress_bar
from ....utils.media.decoder import Decoder
from .findings import Findings, in_parallel
from .sources import Rows

log = logging.getLogger(__name__)


def nearest_size(shapes: np.ndarray, sizes: Sequence[Sequence[int]]) -> np.ndarray:
    """For each `[width, height]`, the index of the size nearest in aspect ratio.

    Unknown shapes, which are of unreadable files, are shared out as the known ones are. In a size of their
    own, they would be replaced by clips of another shape.
    """
    known = shapes.min(axis=1) > 0
    ratios = np.log(shapes[known, 0] / shapes[known, 1])
    nearest = np.zeros(len(shapes), np.uint8)
    best = np.full(len(ratios), np.inf)
    chosen = nearest[known]
    for index, (width, height) in enumerate(sizes):
        distance = np.abs(ratios - np.log(width / height))
        chosen[distance < best] = index
        best = np.minimum(best, distance)
    nearest[known] = chosen
    nearest[~known] = np.resize(chosen, len(shapes) - len(chosen))
    return nearest


def row_shapes(
    rows: Rows, findings: Findings, run_dir: Path, workers: int, timeout: float, world: Ranks
) -> np.ndarray:
    """Each row's width and height, `[rows, 2]`; zeros for an unreadable one. A collective."""
    listed = [
        np.zeros((len(p.rows), 2), np.int32) if p.listing.sizes is None else p.listing.sizes[p.rows]
        for p in rows.parts
    ]
    shapes = np.concatenate(listed)
    unknown = np.flatnonzero(shapes.min(axis=1) <= 0)
    if not len(unknown):
        return shapes
    index = run_dir / "sizes" / f"{rows.fingerprint[:32]}.npy"
    if world.on_main(index.exists):
        stored: np.ndarray = np.load(index)
        return stored

    def measure(decoder: Decoder, row: int) -> tuple[int, int]:
        listing, number = rows[row]
        try:
            file = listing.file(number)
            info = findings.get(file.signature()) or decoder.probe(file)
        except Unreadable as error:
            info = error
        return (0, 0) if isinstance(info, Unreadable) else (info.width, info.height)  # training names those

    log.info("Aspect buckets need the sizes of %s files, which are measured once", f"{len(unknown):,}")
    mine = unknown[world.rank :: world.size]
    measured = np.zeros((len(mine), 2), np.int32)
    with progress_bar("sizes", len(mine), "file", show=world.is_main) as bar:
        for position, shape in enumerate(in_parallel(measure, map(int, mine), max(1, workers), timeout)):
            measured[position] = shape
            bar.update()
    for rank, found in enumerate(world.gather(measured)):
        shapes[unknown[rank :: world.size]] = found
    if world.is_main:
        index.parent.mkdir(parents=True, exist_ok=True)
        with replacing(index) as temporary:
            np.save(temporary, shapes)
    return shapes
