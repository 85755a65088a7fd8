"""The report's sections. The page has no script, and its policy forbids loading anything."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

from ...utils.errors import UserError
from ...utils.files import replacing
from ..profiling.speed import MEASURED
from .charts import chart, colour, number
from .markup import Markup, joined, table, tag
from .records import Run, flattened, is_number, read_runs
from .samples import samples

MOST_REJECTED = 200
GENERATOR = tag("meta", name="generator", content="Cineloom report")
POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
STYLE = Markup("""
:root { color-scheme: light dark; --faint: #8884; --muted: color-mix(in srgb, CanvasText 65%, Canvas); }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 0 auto; padding: 1rem; }
h1, h3, p, summary, #rejected tbody th, #config td { overflow-wrap: anywhere; }
h2 { margin-top: 2rem; border-bottom: 1px solid var(--faint); }
h3 { font-size: 1rem; margin: 1.2rem 0 .3rem; }
p { margin: .3rem 0; }
p, small, .strip figcaption { color: var(--muted); }
nav a { margin-right: 1rem; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 20rem), 1fr)); gap: 1rem; }
figure { margin: 0; }
svg line { stroke: var(--faint); }
svg text { fill: var(--muted); font-size: 11px; }
polyline { fill: none; stroke-width: 1.6; stroke-linejoin: round; }
.scroll, .strip, pre { overflow-x: auto; }
.strip { display: flex; gap: .5rem; }
.strip figure { flex: none; }
video, img { display: block; max-width: min(90vw, 48rem); }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
td, th { padding: .2rem 1.2rem .2rem 0; min-width: 4rem; text-align: left; vertical-align: top; }
tr { border-bottom: 1px solid var(--faint); }
tbody th { font-weight: normal; }
.swatch { display: inline-block; width: .8em; height: .8em; margin-right: .4em; border-radius: 2px; }
""")


def write_report(folders: Sequence[Path], out: Path) -> None:
    """A file at `out` is replaced only if it is an earlier report."""
    try:
        page = _page(read_runs(folders))
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be read: {error.strerror}") from error
    if out.exists() and not (out.is_file() and _is_report(out)):
        raise UserError(f"{out} exists and is no report, so it is not replaced")
    with replacing(out) as temporary:
        temporary.write_text(page, encoding="utf-8")


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(1024)
    return not head or GENERATOR.encode() in head


def _page(runs: Sequence[Run]) -> str:
    labels = [
        joined([tag("span", class_="swatch", style=f"background: {colour(index)}"), run.name])
        for index, run in enumerate(runs)
    ]
    names = list(dict.fromkeys(name for run in runs for name in run.curves))
    parts = [name for name in names if re.fullmatch(r"val_loss_(t\d+_\d+|\d+f_.*)", name)]
    main = sorted((n for n in names if n not in (*parts, *MEASURED)), key=lambda n: n in ("lr", "grad_norm"))
    sections = {
        "Summary": [_summary(runs, labels, [*main, *(n for n in names if n in MEASURED)])],
        "Curves": _charts(runs, main),
        "Samples": list(samples(runs, labels)),
        "Held-out loss by timestep and bucket": _charts(runs, parts),
        "Metrics": _scores(runs, labels),
        "Throughput": _charts(runs, [name for name in names if name in MEASURED]),
        "Rejected files": list(_rejected(runs, labels)),
        "Config": list(_configs(runs, labels)),
    }
    anchors = {title: title.split()[0].lower() for title, content in sections.items() if content}
    title = ", ".join(run.name for run in runs)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        GENERATOR,
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", STYLE),
    )
    body = tag(
        "body",
        tag("h1", title),
        tag("p", f"Cineloom report, {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"),
        tag("nav", *(joined([tag("a", name, href=f"#{anchor}"), " "]) for name, anchor in anchors.items())),
        *(tag("section", tag("h2", name), *sections[name], id=anchor) for name, anchor in anchors.items()),
    )
    return "<!doctype html>\n" + tag("html", head, body, lang="en") + "\n"


def _summary(runs: Sequence[Run], labels: Sequence[Markup], names: Iterable[str]) -> Markup:
    rows = [["step", *(f"{run.step:,}" for run in runs)]]
    rows += [[n, *(number(run.curves[n][-1][1]) if n in run.curves else "" for run in runs)] for n in names]
    return table(["Latest", *labels], rows)


def _charts(runs: Sequence[Run], names: Sequence[str]) -> list[Markup]:
    legend = [run.name for run in runs]
    charts = [
        chart(
            name, [run.curves.get(name, []) for run in runs], legend, may_be_log=name not in ("lr", *MEASURED)
        )
        for name in names
    ]
    return [tag("div", *charts, class_="charts")] if charts else []


def _scores(runs: Sequence[Run], labels: Sequence[Markup]) -> list[Markup]:
    keys = ("name", "step", "value", "samples", "extractor", "clips", "preprocessing")
    rows = [
        [label, *(number(value) if is_number(value := score.get(key, "")) else value for key in keys)]
        for run, label in zip(runs, labels, strict=True)
        for score in run.scores
    ]
    return [table(["Run", *map(str.capitalize, keys)], rows)] if rows else []


def _rejected(runs: Sequence[Run], labels: Sequence[Markup]) -> Iterator[Markup]:
    for run, label in zip(runs, labels, strict=True):
        count = len(run.rejected)
        more = f"; the first {MOST_REJECTED} follow, and rejected.jsonl has all" * (count > MOST_REJECTED)
        yield tag("p", label, f": {count:,}{more}" if count else ": none")
        if count:
            rows = ([line.get("path", ""), line.get("reason", "")] for line in run.rejected[:MOST_REJECTED])
            yield table(["File", "Reason"], rows)


def _configs(runs: Sequence[Run], labels: Sequence[Markup]) -> Iterator[Markup]:
    configs = [flattened(run.config) for run in runs]
    rows = [
        [key, *(json.dumps(c[key], ensure_ascii=False, default=str) if key in c else "" for c in configs)]
        for key in dict.fromkeys(key for config in configs for key in config)
    ]
    if differing := [row for row in rows if len(set(row[1:])) > 1]:
        yield table(["Differs", *labels], differing)
    for run, label in zip(runs, labels, strict=True):
        yield tag("details", tag("summary", label), tag("pre", run.config_text))
