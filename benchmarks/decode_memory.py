"""Shows that memory and open files stay level over many decodes, good and bad files mixed.

    python benchmarks/decode_memory.py [--decodes 5000] [--backend av|decord]

It exits 1 if the reading process or its decoder child grows once the first third of the decodes is done.
"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from PIL import Image  # noqa: E402
from support.clips import cut_off, paint, write_clip  # noqa: E402

from cineloom.utils.errors import Unusable  # noqa: E402
from cineloom.utils.media.decoder import Decoder  # noqa: E402
from cineloom.utils.media.types import MediaFile  # noqa: E402

ALLOWED_GROWTH_MB = 5
SIZE = (320, 180)


def make_files(folder: Path) -> list[Path]:
    """One file of each common kind, and the bad ones that every scraped set has."""
    Image.fromarray(paint(0, *SIZE)).save(folder / "image.jpg")
    (folder / "page.mp4").write_text("<html>404</html>")
    return [
        *(write_clip(folder / f"clip.{suffix}", 40, 16, size=SIZE) for suffix in ("mp4", "mkv", "ts")),
        write_clip(folder / "clip.avi", 40, 16, size=SIZE, codec="mpeg4"),
        write_clip(folder / "clip.gif", 40, 16, size=SIZE, codec="gif", pix_fmt="rgb8"),
        cut_off(write_clip(folder / "cut.mkv", 40, 16, size=SIZE)),
        folder / "image.jpg",
        folder / "page.mp4",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--decodes", type=int, default=5000)
    parser.add_argument("--backend", choices=["av", "decord"], default="av")
    options = parser.parse_args()
    outcomes: Counter[str] = Counter()
    readings = []
    print("decodes  owner MB  child MB  open files")
    with tempfile.TemporaryDirectory() as folder, Decoder(options.backend) as decoder:
        files = make_files(Path(folder))
        for count in range(1, options.decodes + 1):
            # A new name each time, as in a large set, so that whatever is kept per file would show.
            file = MediaFile(str(shutil.copy(files[count % len(files)], f"{folder}/{count}")))
            try:
                frames = 4 if decoder.probe(file).duration else 1
                size = (160, 96) if count % 3 else None
                decoder.read(file, frames, 8, count % 13 / 8 if frames > 1 else 0, size)
                outcomes["read"] += 1
            except Unusable as error:
                outcomes[error.kind] += 1
            Path(file.path).unlink()
            if count % max(1, options.decodes // 10) == 0:
                both = psutil.Process(), psutil.Process(decoder.pid)
                owner, child = (process.memory_info().rss / 1e6 for process in both)
                readings.append((owner + child, sum(process.num_fds() for process in both)))
                print(f"{count:7}  {owner:8.1f}  {child:8.1f}  {readings[-1][1]:10}")
    megabytes, files_open = (
        last - warm for last, warm in zip(readings[-1], readings[len(readings) // 3], strict=True)
    )
    print(f"{dict(outcomes)}; growth after warm-up: {megabytes:.1f} MB, {files_open} open files")
    return int(megabytes > ALLOWED_GROWTH_MB or files_open > 0)


if __name__ == "__main__":
    sys.exit(main())
