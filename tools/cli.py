"""The command line. It imports a command's code only once the arguments are understood."""

import argparse
import gc
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

from .. import __version__
from ..utils.errors import RunError, UserError
from ..utils.files import no_space_cause
from ..utils.logs import console_logging
from ..utils.storage.urls import is_url, without_secrets
from .prepare.thresholds import Thresholds, flag


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 2 for a user's mistake, and 1 for a run that failed."""
    if "OMP_WAIT_POLICY" not in os.environ:
        # By default torch's idle threads spin so long that, on a busy machine, they starve the working ones.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    command, arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        with console_logging():
            _function(command, arguments)(**arguments)
            sys.stdout.flush()
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`; keep the exit from flushing into the pipe again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (cause := no_space_cause(error)) is None:
            raise
        print(
            f"error: cannot write {getattr(error, 'filename', None) or 'the result'}: {cause}",
            file=sys.stderr,
        )
        return 1
    return 0


def _function(command: str, arguments: dict[str, Any]) -> Callable[..., object]:
    if arguments.pop("debug", False):
        arguments["overrides"] = [*arguments["overrides"], "parallel.nproc=1"]
    if arguments.pop("dry_run", False):
        command = "dry_run"
    # Collecting among torch's objects would take a third of the import, and most of a second at the exit.
    pause = gc.isenabled() and "torch" not in sys.modules
    if pause:
        gc.disable()
    module = import_module(f".commands.{'train' if command == 'cache' else command}", __package__)
    if pause:
        gc.freeze()
        gc.enable()
    function: Callable[..., object] = getattr(module, command)
    return function


def _parse(argv: list[str]) -> tuple[str, dict[str, Any]]:
    parser = argparse.ArgumentParser(prog="cineloom", description="Train and sample text-to-video diffusion.")
    parser.add_argument("--version", action="version", version=f"cineloom {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, takes_run: bool) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if takes_run:
            sub.add_argument("run", metavar="RUN", help="a run, a checkpoint or an export: a folder or a URL")
            sub.add_argument(
                "--weights", choices=["ema", "raw"], help="by default the EMA, where there is one"
            )
        return sub

    recipe_help = "a YAML file, or a bundled recipe such as t2v"
    train = command("train", "train a recipe, or continue its run", takes_run=False)
    train.add_argument("--cfg", required=True, help=recipe_help)
    train.add_argument(
        "--dry-run", action="store_true", help="print the config, the plan and a memory estimate"
    )
    train.add_argument("--debug", action="store_true", help="run in one process")

    cache = command("cache", "encode the latents and texts ahead of training", takes_run=False)
    cache.add_argument("--cfg", required=True, help=recipe_help)

    check = command("check", "report what training would make of some data", takes_run=False)
    check.add_argument("path", metavar="PATH", help="a folder or a listing")
    check.add_argument("--cfg", default="t2v", help="the recipe whose buckets count (default: t2v)")
    check.add_argument(
        "--json", dest="as_json", action="store_true", help="print one line per sample instead"
    )
    check.add_argument("--sheet", type=_local, metavar="PNG", help="where the contact sheet goes")
    check.add_argument("--workers", type=int, metavar="N", help="decoder processes (default: one per core)")

    sample = command("sample", "make clips from prompts", takes_run=True)
    prompts = sample.add_mutually_exclusive_group()
    prompts.add_argument("--prompts", type=_local, metavar="FILE", help="one prompt per line")
    prompts.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    sample.add_argument("--out", type=_local, required=True, metavar="DIR")
    sample.add_argument("--seed", type=int, default=0)
    sample.add_argument("--frames", type=int, help="by default, those of the longest slot")
    sample.add_argument("--size", type=_size, metavar="WIDTHxHEIGHT")
    sample.add_argument("--fps", type=float)
    sample.add_argument("--steps", type=int, help="denoising steps")
    sample.add_argument("--guidance", type=float, help="the classifier-free guidance scale")
    sample.add_argument("--guidance-rescale", type=float, help="from 0 to 1; counters overexposure")
    sample.add_argument("--negative-prompt", metavar="TEXT")

    sample.add_argument(
        "--first-frame", type=_local, metavar="IMG", help="the picture that each clip starts with"
    )
    sample.add_argument(
        "--condition",
        dest="conditions",
        type=_condition,
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a picture or a video for one of the model's conditions; may be repeated",
    )

    predict = command(
        "predict",
        "caption videos and pictures, or inflect words: one JSON line each. RUN may also be the hub name "
        "or the folder of a video-language model",
        takes_run=True,
    )
    predict.add_argument(
        "source", metavar="INPUT", help="a picture, a video, a folder, a listing, or a file of lines"
    )
    predict.add_argument("--prompt", metavar="TEXT", help="what a video-language model is asked")
    predict.add_argument("--frames", type=int, metavar="N", help="how many of each video it sees")
    predict.add_argument("--beams", type=int, metavar="N", help="1 decodes greedily")
    predict.add_argument(
        "--mask", type=_local, metavar="IMG", help="BLIP sees only where this picture is white"
    )
    predict.add_argument(
        "--write-sidecars", action="store_true", help="write each caption beside its file, if that has none"
    )

    command("evaluate", "print the metrics of the held-out rows as JSON", takes_run=True)

    export = command("export", "write a model with all that sampling needs", takes_run=True)
    export.add_argument("--out", type=_local, required=True, metavar="DIR")
    export.add_argument("--format", choices=["native", "diffusers", "comfyui", "vgen"], default="native")

    for sub in commands.choices.values():
        sub.add_argument(
            "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="config overrides, parsed as YAML"
        )

    _add_prepare(
        command("prepare", "make a training set of captioned shots from raw footage", takes_run=False)
    )

    report = command("report", "write one HTML page on a run, or on several side by side", takes_run=False)
    report.add_argument("runs", type=_local, nargs="+", metavar="RUN", help="a run folder")
    report.add_argument(
        "--out",
        type=_local,
        metavar="FILE",
        help="by default report.html: in the run's folder, or here for several",
    )

    if not argv or argv[0] not in commands.choices:
        parser.parse_args(argv)  # prints the help, the version or the mistake, and exits
    return argv[0], vars(commands.choices[argv[0]].parse_intermixed_args(argv[1:]))


def _add_prepare(prepare: argparse.ArgumentParser) -> None:
    prepare.add_argument("raw", type=_local, nargs="+", metavar="RAW", help="a folder of videos, or a video")
    prepare.add_argument("--out", type=_local, required=True, metavar="DIR")
    prepare.add_argument(
        "--captioner", metavar="NAME", help="the hub name or the folder of a video-language model, or none"
    )
    prepare.add_argument("--prompt", metavar="TEXT", help="what the captioner is asked")
    prepare.add_argument("--frames", type=int, metavar="N", help="how many of each shot it sees")
    prepare.add_argument(
        "--export", action="store_true", help="also encode each kept shot as a file of its own, in DIR/clips"
    )
    prepare.add_argument("--workers", type=int, metavar="N", help="decoder processes (default: one per core)")
    group = prepare.add_argument_group("thresholds", "They can be changed without decoding again.")
    for known in fields(Thresholds):
        meaning = f"{known.metadata['help']} (default: %(default)g)"
        group.add_argument(flag(known.name), type=float, default=known.default, metavar="X", help=meaning)


def _local(text: str) -> Path:
    if is_url(text):
        raise argparse.ArgumentTypeError(f"should be a local path, got {without_secrets(text)}")
    return Path(text)


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)[x,](\d+)", text.lower())):
        raise argparse.ArgumentTypeError(f"should be like 448x256, got '{text}'")
    return int(match[1]), int(match[2])


def _condition(text: str) -> tuple[str, Path]:
    name, _, file = text.partition("=")
    if not (name and file):
        raise argparse.ArgumentTypeError(f"should be like edges=clip.mp4, got '{text}'")
    return name, _local(os.path.expanduser(file))  # noqa: PTH111 (pathlib's raises for an unknown user)
