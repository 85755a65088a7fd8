import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.layouts import ONE_LINE_CAPTIONS, WRITERS

from cineloom.modules.datasets.listing import read_listing
from cineloom.utils import text
from cineloom.utils.errors import UserError

PIECES = [
    "a",
    " ",
    ",",
    ";",
    "\t",
    '"',
    "\\",
    "|||",
    "#",
    "é",
    "猫",
    "🐈",
    "\u2028",
    "\n",
    "NA",
    "007",
    "}",
    "{",
    ":",
]
CAPTIONS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join).filter(str.strip)
IDS = st.sampled_from(["a", "b c", "d/é", "007", "x.y", "video", "clip,1"])
PAIRS = st.lists(st.tuples(IDS, CAPTIONS), min_size=1, max_size=12)


def save(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize("key", WRITERS)
@given(pairs=PAIRS, chunk=st.sampled_from([150, 173, 1 << 20]), encoding=st.sampled_from(["utf-8", "utf-16"]))
def test_what_is_written_is_read_back_wherever_blocks_end(
    tmp_path_factory, samples, key, pairs, chunk, encoding
):
    if key in ONE_LINE_CAPTIONS:
        pairs = [(name, caption.replace("\n", " ")) for name, caption in pairs]
    if key == "vgen":  # There, doubled quotes within quotes are a CSV writer's.
        pairs = [(name, f"a{caption}") for name, caption in pairs]
    if key in ("id_map", "name_map"):
        pairs = list(dict(pairs).items())
    expected = {}
    for name, caption in pairs:
        expected.setdefault(f"{name}.mp4", []).append(caption.strip())
    files = {name: content.encode(encoding) for name, content in WRITERS[key][1](pairs).items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_BYTES", chunk)
        assert samples(save(tmp_path_factory.mktemp(key), files)) == list(expected.items())


@pytest.mark.parametrize("key", WRITERS)
@given(
    edits=st.lists(
        st.tuples(
            st.integers(0, 400),
            st.integers(0, 30),
            st.binary(max_size=3)
            | st.sampled_from([*PIECES, "[", "]", "null", "true", "\r"]).map(str.encode),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_a_damaged_listing_is_read_or_refused_and_never_crashes(tmp_path_factory, key, edits):
    pairs = [("a", 'a cat, "asleep"'), ("b/c", "thé"), ("d", "x")]
    files = {name: bytearray(content.encode()) for name, content in WRITERS[key][1](pairs).items()}
    name, data = next(iter(files.items()))
    for start, length, insert in edits:
        start %= len(data) + 1
        data[start : start + length] = insert
    folder = save(tmp_path_factory.mktemp(key), files)
    try:
        listing = read_listing(folder / name)
    except UserError as error:
        assert str(folder) in str(error)
    else:
        for row in range(len(listing)):
            assert listing.name(row) and listing.file(row).path.startswith("/")
            assert all(caption and caption == caption.strip() for caption in listing.captions(row))
