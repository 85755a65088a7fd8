"""Takes hold of a job's run folder, of which each machine may have its own, and of its mirror."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...utils.config import Config
from ...utils.errors import UserError
from ...utils.files import make_folder
from ...utils.storage.remote import Remote
from ..checkpoint.side import Side
from ..distributed.world import World
from ..launch.failure import name_ranks
from ..mirror.joining import joined
from ..mirror.mirror import Mirror
from ..run_folder import lock_run


@contextmanager
def holding_run_dir(cfg: Config, world: World, saves: bool) -> Iterator[Mirror | None]:
    """`saves` says that the job will write checkpoints. A collective."""
    folder, url = Path(cfg.run_dir), cfg.checkpoint.mirror
    if url and Path(url.removeprefix("file://")).resolve() == folder.resolve():
        raise UserError("checkpoint.mirror: is run_dir itself. Choose another place")
    with ExitStack() as stack:
        world.on_main(lambda: bool(stack.enter_context(lock_run(folder))))
        keepers = _keepers(folder, world)
        if (apart := [rank for rank, keeper in enumerate(keepers) if keeper]) and saves and not url:
            raise UserError(
                f"run_dir: {name_ranks(apart[:8])} cannot see the folder of rank 0, so no checkpoint would "
                "be whole. Choose a folder that all machines share, or set checkpoint.mirror"
            )
        is_keeper = keepers[world.rank] == world.rank
        if is_keeper and not world.is_main:
            stack.enter_context(lock_run(folder))
        if url:
            remote = Remote.at(url, cfg.parallel.timeout)
            yield stack.enter_context(joined(folder, remote, is_keeper, Side(world)))
        else:
            yield None


def _keepers(folder: Path, world: World) -> list[int]:
    """For each rank, the first one that has the same folder. Neither paths nor host names tell."""
    if world.size == 1:
        return [0]
    prefix = f".rank_{world.on_main(lambda: uuid.uuid4().hex)}_"
    make_folder(folder, "run_dir")
    (probe := folder / f"{prefix}{world.rank}").touch()
    try:
        world.gather(None)
        seen = [path.name for path in folder.glob(f"{prefix}*")]
        keepers = world.gather(min(int(name.removeprefix(prefix)) for name in seen))
    finally:
        probe.unlink()
    for left in folder.glob(".rank_*") if keepers[world.rank] == world.rank else ():  # by a kill
        if not left.name.startswith(prefix):
            left.unlink(missing_ok=True)
    world.gather(None)
    return keepers
