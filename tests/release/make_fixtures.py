"""Runs the recipes in `inputs/` with the first release, and keeps what it wrote and what it gave.

    git worktree add ../first-release f35c028
    python tests/release/make_fixtures.py ../first-release

`stored.tar.xz` gets the release's recipes, its manual's plugins, the clips, and its runs and exports, byte
for byte. `recorded.json` gets each job's commands with their results, and the release's public names, and
`resolved.jsonl` the config that it made of each bundled recipe.
"""

import importlib
import inspect
import json
import multiprocessing
import os
import re
import shutil
import signal
import socket
import sys
import tarfile
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

HERE = Path(__file__).resolve().parent
WORK = Path("/tmp/cineloom-fixtures")  # stored configs hold absolute paths, so this one tells nothing
PROMPT = "clip number 3"
CLIP = "clips/clip00.mp4"

#: The ranks of each run that is stored half way.
STOPPED = {"ddp": 2, "fsdp": 2, "lora": 1, "fit": 1, "own_task": 1}
SIGNAL_AT = 3  # SIGTERM comes within this update, so the run stops after the next
#: Jobs that the tests repeat from the start: the commands that follow `train --cfg NAME.yaml`.
REPEATED = {
    **{f"{recipe}_curve": [] for recipe in ("t2v", "compose", "caption", "inflection")},
    "unet": [],
    "dropout": [],
    "from_export": [],
    "documented_model": [],
    "documented_task": [],
    "documented_condition": [f"sample runs/documented_condition --condition brightness={CLIP}"],
    "vgen_style": [],
    "own_task": [
        "predict runs/own_task face --beams 2",
        "cache --cfg own_task.yaml",
        "train --cfg own_task.yaml engine.type=count_words engine.times=3",
    ],
    "own_parts": [
        f"sample runs/own_parts --condition Tint={CLIP} --condition Tint.minus=clips/clip01.mp4 "
        f"--condition LatentMean={CLIP}"
    ],
    "subclassed_parts": [],
    "subclassed_task": ["predict runs/subclassed_task 1.5"],
    "subclassed_captioner": [],
}
EVERY_KEY = {
    "conditions": [
        "conditions=[first_frame]",
        "eval={every: 4, metrics: [psnr]}",
        "profile=true",
        "data.path=[{path: clips, weight: 1, root: clips, layout: sidecars, caption_column: null}]",
    ],
    "lora": ["lora.rank=2"],
}
PUBLIC_MODULES = [
    "cineloom.utils.errors",
    "cineloom.utils.registry",
    *(f"cineloom.utils.interfaces.{n}" for n in ("components", "conditions", "data", "metrics", "training")),
]
COMMANDS = ("train", "cache", "check", "sample", "predict", "evaluate", "export", "report")


def run(command, ranks=1, signal_at=None):
    """Run `cineloom COMMAND` in forked ranks, and return what it printed."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    printed = Path("printed.txt")
    printed.write_text("")
    fork = multiprocessing.get_context("fork")
    processes = [
        fork.Process(target=run_rank, args=(command.split(), rank, ranks, port, signal_at, printed))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit(f"failed: cineloom {command}")
    return printed.read_text()


def run_rank(arguments, rank, ranks, port, signal_at, printed):
    from cineloom.tools.cli import main

    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    socket.gethostname = lambda: "localhost"  # it goes into the lock, and the name of TensorBoard's file
    os.dup2(os.open(printed, os.O_WRONLY | os.O_APPEND), 1)
    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == signal_at:
            signal.raise_signal(signal.SIGTERM)

    register_optimizer_step_post_hook(count)
    sys.exit(main(arguments))


def copy_from(checkout):
    """The four recipes, and each code block of the manual that registers something."""
    for folder in ("recipes", "manual"):
        Path(folder).mkdir()
    for recipe in ("t2v", "compose", "caption", "inflection"):
        text = (checkout / f"configs/{recipe}.yaml").read_text()
        Path(f"recipes/{recipe}.yaml").write_text(text.replace("base: t2v\n", "base: t2v.yaml\n"))
    for page in (checkout / "docs").glob("*.md"):
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        for number, block in enumerate(block for block in blocks if ".register_" in block):
            preamble = "" if "from cineloom import" in block else "from cineloom import HOOK, TASK\n"
            Path(f"manual/{page.stem}_{number}.py").write_text(preamble + block)


def write_clips():
    from cineloom.utils.media.write import write_video

    Path("clips").mkdir()
    rng = np.random.default_rng(0)
    for number in range(12):
        blocks = rng.integers(40, 256, (4, 4, 3), np.uint8).repeat(4, 0).repeat(4, 1)
        write_video(f"clips/clip{number:02d}.mp4", np.stack([np.roll(blocks, k, 1) for k in range(6)]), 8)
        Path(f"clips/clip{number:02d}.txt").write_text(f"clip number {number}")


def write_every_key():
    """Resolved configs, which between them have every key."""
    from cineloom.utils.config import dump_config, load_config

    Path("every_key").mkdir()
    for name, overrides in EVERY_KEY.items():
        Path(f"every_key/{name}.yaml").write_text(dump_config(load_config("ddp.yaml", overrides)))


def write_resolved(checkout):
    from cineloom.utils.config import load_config

    names = sorted(path.stem for path in checkout.glob("configs/*.yaml"))
    lines = (json.dumps([name, load_config(name)]) + "\n" for name in names)
    (HERE / "resolved.jsonl").write_text("".join(lines))


def curves(name):
    """The lines of a run's `metrics.jsonl`, and of its autoencoder's, without what a clock measured."""
    from cineloom.engine.speed import MEASURED

    run_dir = Path("runs", name)
    return {
        path.relative_to(run_dir).as_posix(): [
            {key: value for key, value in json.loads(line).items() if key not in MEASURED}
            for line in path.read_text().splitlines()
        ]
        for path in sorted(run_dir.rglob("metrics.jsonl"))
    }


def record_stopped(name, ranks):
    """Leaves the unbroken run's export in `exports/`, and the stopped run in `stopped/`."""
    command = f"train --cfg {name}.yaml"
    for signal_at in (None, SIGNAL_AT):
        if name == "ddp":
            run("cache --cfg ddp.yaml", ranks)
        run(command, ranks, signal_at)
        if signal_at is None:
            record = {"ranks": ranks, "curves": curves(name)}
            run(f"export runs/{name} --out exports/{name}")
            shutil.rmtree(f"runs/{name}")
    Path("stopped").mkdir(exist_ok=True)
    shutil.move(f"runs/{name}", "stopped")
    return record


def record_repeated(name, further):
    calls = Path("calls.txt")
    calls.write_text("")
    run(f"train --cfg {name}.yaml")
    record = {"curves": curves(name), "printed": {}}
    for command in further:
        if command.startswith("sample"):
            command += f" --frames 1 --out samples/{name}"
        record["printed"][command] = run(command)
    return record | {"calls": sorted(set(calls.read_text().split()))}


def write_samples():
    import cineloom

    folders = ("exports/ddp", "stopped/ddp", "stopped/fsdp", "stopped/lora")
    np.savez("samples/stored.npz", **{f: cineloom.load(f).generate(PROMPT, as_float=True) for f in folders})


def parameters(target):
    return [name for name in inspect.signature(target).parameters if name != "self"]


def methods(cls):
    found = inspect.getmembers(cls, inspect.isfunction)
    return {name: parameters(method) for name, method in found if not name.startswith("_")}


def public_names():
    import cineloom
    from cineloom.tools.pipeline import Pipeline
    from cineloom.utils import registry
    from cineloom.utils.config.specs import SELECTORS

    names = {"cineloom": cineloom.__all__}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        defined = re.findall(r"^(?:class |def )?([A-Za-z]\w*)(?:[(:]| = )", inspect.getsource(module), re.M)
        names[module.__name__] = [
            name for name in defined if name in vars(module) and not isinstance(vars(module)[name], TypeVar)
        ]
    callables = {
        f"{module}:{name}": parameters(value)
        for module in names
        for name in names[module]
        if inspect.isfunction(value := getattr(sys.modules[module], name)) or hasattr(value, "_fields")
    }
    arguments = {}
    for name in names[registry.__name__]:
        if isinstance(found := getattr(registry, name), registry.Registry):
            offered = SELECTORS[found.key].offered if found.key in SELECTORS else ()
            arguments[name] = {
                kind: [p for p in parameters(found.target({"type": kind})) if p not in offered]
                for kind in found.names()
            }
    return {
        "names": names,
        "callables": callables,
        "pipeline": methods(Pipeline),
        "registry": methods(registry.Registry),
        "arguments": arguments,
        "flags": {c: sorted(set(re.findall(r"--[a-z][\w-]+", run(f"{c} --help")))) for c in COMMANDS},
    }


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


def main(checkout):
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(checkout))
    for module in (
        "cineloom.tools.api",
        "torch._dynamo",
        "torch.utils.tensorboard",
        "peft",
        "diffusers.models",
    ):
        importlib.import_module(module)  # once, for all the forks
    shutil.copytree(HERE / "inputs", WORK)
    os.chdir(WORK)
    copy_from(checkout)
    write_clips()
    write_every_key()
    write_resolved(checkout)
    recorded = public_names()
    recorded["stopped"] = {name: record_stopped(name, ranks) for name, ranks in STOPPED.items()}
    recorded["repeated"] = {name: record_repeated(name, further) for name, further in REPEATED.items()}
    write_samples()

    (HERE / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")
    with tarfile.open(HERE / "stored.tar.xz", "w:xz") as archive:
        for folder in ("recipes", "manual", "every_key", "clips", "stopped", "exports", "samples"):
            archive.add(folder, filter=anonymous)
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
