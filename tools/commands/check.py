"""`cineloom check`."""

import hashlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ...modules.datasets.video.clips import Clips
from ...modules.datasets.video.findings import FindingsWriter, findings_folder
from ...modules.datasets.video.sources import Defaults, Rows, read_source, stray_masks
from ...modules.datasets.video.verdicts import Verdict, judge_all
from ...utils.config import Config, load_run_config, resolve_config
from ...utils.config.draft import make_draft
from ...utils.config.merge import override
from ...utils.config.parse import parse_yaml
from ...utils.config.schema import Source, as_sources
from ...utils.cores import usable_cores
from ...utils.errors import UserError
from ...utils.files import make_folder
from ...utils.logs import progress_bar
from ...utils.media.write import write_image
from ...utils.storage.paths import Storage
from ...utils.storage.urls import is_url
from . import train  # noqa: F401  (registers the built-in components and jobs)
from .check_remarks import Remarks
from .check_summary import Summary

log = logging.getLogger(__name__)


def check(
    path: str, cfg: str, as_json: bool, sheet: Path | None, workers: int | None, overrides: Sequence[str]
) -> None:
    """Print what training would make of the data at `path`, and keep the findings for it."""
    if workers is not None and workers < 1:
        raise UserError(f"--workers: should be 1 or more, got {workers}")
    run_dir = make_draft(cfg, [f"data.path={json.dumps(path)}", *overrides]).content["run_dir"]
    config = load_run_config(cfg, [*overrides, f"run_dir={json.dumps(run_dir)}"])  # of a run on this data
    data, sources = config.data, _sources(path, config)
    if data.dataset.type not in ("MediaDataset", "CaptionDataset"):
        raise UserError(
            f"data.dataset: check knows how MediaDataset reads files, but not {data.dataset.type}"
        )
    if sheet is not None:
        _prepare_sheet(sheet, sources)
    storage = Storage(data.download_dir, data.download_limit_gb, config.parallel.timeout)
    rows = Rows([read_source(source, "PATH", None, storage, Defaults.of(data)) for source in sources])
    if as_json:  # the summary has all this otherwise
        _log_listings(rows)

    with closing(Clips(rows, data, data.dataset.crop, data.dataset.flip)) as clips:
        summary, remarks = Summary(clips, data.batch_sizes), Remarks(clips)
        writers = {part.listing.path: FindingsWriter(part.listing.path) for part in rows.parts}
        verdicts = judge_all(
            clips, min(workers or usable_cores(), len(rows)), data.dataset.type == "MediaDataset"
        )
        with closing(verdicts), progress_bar("check", len(rows), "row") as bar:
            for verdict in verdicts:
                summary.add(verdict)
                remarks.add(verdict)
                if verdict.probe is not None:
                    writers[rows[verdict.row][0].path].add(*verdict.probe)
                if as_json:
                    print(_json_line(clips, verdict))
                bar.update()
        is_kept = _save_findings(list(writers.values()), sources)
        if as_json:
            for line in remarks.lines(config):
                log.info("%s", _printable(line))
        else:
            print(*map(_printable, summary.lines(list(remarks.lines(config)))), sep="\n")
            sheet = sheet or _default_sheet(sources, is_kept)
        if sheet is not None and (picture := summary.sheet()) is not None:
            write_image(sheet, picture)
            print(_printable(f"Contact sheet: {sheet}"), file=sys.stderr if as_json else sys.stdout)


def _sources(path: str, cfg: Config) -> list[Source]:
    """PATH is a path, or a mapping or list in YAML. One that the recipe names has the recipe's keys."""
    is_yaml = path[:1] + path[-1:] in ("[]", "{}") and not os.path.lexists(path)
    given = parse_yaml(path, "PATH") if is_yaml else path
    content = override(cfg, {"data.path": given if isinstance(given, list) else [given]})
    named = {source.path: source for source in as_sources(cfg.data.path or [])}
    sources = as_sources(resolve_config(content).data.path)
    return sources if is_yaml else [named.get(source.path, source) for source in sources]


def _log_listings(rows: Rows) -> None:
    for listing, _, _ in rows.parts:
        for level, lines in ((logging.INFO, listing.notes), (logging.WARNING, listing.warnings)):
            for line in lines:
                log.log(level, "%s: %s", listing.path, _printable(line))
    for stray in stray_masks(rows.parts).items():
        log.warning("Left out %s: %s", *stray)


def _json_line(clips: Clips, verdict: Verdict) -> str:
    row, reason = verdict.row, None if verdict.refusal is None else str(verdict.refusal)
    line = {"path": clips.name(row), **clips.row_fields(row)}
    if "cut" in line:
        line["start"], line["end"] = verdict.seconds or (None, None)
    return json.dumps(line | {"captions": clips.captions(row), "usable": not reason, "reason": reason})


def _printable(text: str) -> str:
    """With escapes for control characters, and for whatever standard output cannot encode."""
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def _is_in_data(path: Path, sources: Sequence[Source]) -> bool:
    names = (name for source in sources for name in (source.path, source.root, source.masks))
    named = [Path(name) for name in names if name and not is_url(name)]
    folders = (os.path.realpath(item if os.path.isdir(item) else item.parent) for item in named)  # noqa: PTH112
    return any(path.resolve().is_relative_to(folder) for folder in folders)


def _prepare_sheet(sheet: Path, sources: Sequence[Source]) -> None:
    if sheet.suffix.lower() != ".png" or sheet.is_dir():
        raise UserError(f"--sheet: should name a .png file, got {sheet}")
    if _is_in_data(sheet, sources):
        raise UserError(f"--sheet: {sheet} is in the data folder, where it could pass for a sample")
    make_folder(sheet.parent, "--sheet")


def _default_sheet(sources: Sequence[Source], beside_findings: bool) -> Path | None:
    """Never in the working directory, which may hold the data."""
    if beside_findings:
        return findings_folder() / f"sheet_{hashlib.sha256(ascii(sources).encode()).hexdigest()[:8]}.png"
    if _is_in_data(Path(tempfile.gettempdir()), sources):
        log.warning("There is no place for the contact sheet outside the data folder; give --sheet")
        return None
    return Path(tempfile.mkdtemp(prefix="cineloom_"), "sheet.png")


def _save_findings(writers: Sequence[FindingsWriter], sources: Sequence[Source]) -> bool:
    cause = "it is in the data folder"
    if not _is_in_data(findings_folder(), sources):
        try:
            for writer in writers:
                writer.save()
            return True
        except OSError as error:
            cause = error.strerror or str(error)
    log.warning("The findings are not kept in %s (%s). XDG_CACHE_HOME moves it", findings_folder(), cause)
    return False
