import pytest
from hypothesis import given
from hypothesis import strategies as st

from cineloom.utils import text
from cineloom.utils.errors import UserError
from cineloom.utils.text import read_text, recorded_encodings, text_blocks

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_and_line_end_gives_the_same_text(write, encoding, newline):
    clean = "“CAFÉ” costs 5 €\nnaïve…\n"
    folder = write({"a.txt": clean.replace("\n", newline).encode(encoding)})
    assert read_text(folder / "a.txt") == clean


@pytest.mark.parametrize("clean", ["кошка спит\n", "一只猫 在睡觉\n"])
def test_utf16_without_a_mark_is_read_in_other_scripts(write, clean):
    assert read_text(write({"a.txt": clean.encode("utf-16-le")}) / "a.txt") == clean


@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        ("gbk", "一个男人在海边跑步"),
        ("shift_jis", "猫がソファで寝ている"),
        ("euc-kr", "고양이가 소파에서 자고 있다"),
        ("cp1252", "Un homme marche à la plage"),
        ("cp1252", "un garçon élégant près de la fenêtre"),
        ("cp1252", "a crêpe"),
        ("cp1252", "£5 note"),
        ("cp1250", "mężczyzna idzie plażą z psem"),
        ("cp1251", "кошка спит на диване"),
        ("koi8-r", "кошка спит на диване"),
        ("cp866", "кошка спит на диване"),
        ("cp1252", "a £5 note in a café"),
        ("utf-8", "a dog in a café"),
    ],
)
@pytest.mark.parametrize(("before", "after"), [(0, 0), (5_000, 5_000), (100_000, 0)])
def test_one_caption_anywhere_among_plain_lines_is_read(write, encoding, caption, before, after):
    plain = "a dog runs along the beach\n"
    clean = plain * before + caption + "\n" * bool(after) + plain * after
    assert read_text(write({"a.txt": clean.encode(encoding)}) / "a.txt") == clean


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_read_however_short(write, encoding):
    assert read_text(write({"a.txt": "cat".encode(encoding)}) / "a.txt") == "cat"


def test_files_that_are_not_utf8_are_recorded_with_a_line(write):
    files = {"plain": "a cat", "utf8": "a café", "ru": b"title\n" + "кошка спит на диване".encode("cp1251")}
    folder = write(files | {"mixed": "a café\nand th".encode() + b"\xe9\n"})
    with recorded_encodings() as encodings:
        for name in (*files, "ru", "mixed"):
            read_text(folder / name)
    russian, mixed = encodings.notes()
    assert russian == f"Text files read as cp1251, not UTF-8: 1, such as {folder}/ru: 'кошка спит на диване'"
    assert f"{folder}/mixed: 'a caf" in mixed


def test_a_stray_byte_is_placed_on_its_own_line(write):
    folder = write({"a.txt": "café\r\n".encode() * 200_000 + b"x\xff\n"})
    with pytest.raises(UserError, match="line 200001"):
        read_text(folder / "a.txt")


@pytest.mark.parametrize("data", [b"\0\0\0\x18ftypmp42\0\0\0\0", bytes(range(1, 128)), b"a cat\0"])
def test_binary_data_is_refused(write, data):
    with pytest.raises(UserError, match=r"a\.txt is not a text file"):
        read_text(write({"a.txt": data}) / "a.txt")


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(UserError, match=r"a\.txt does not exist"):
        read_text(tmp_path / "a.txt")
    with pytest.raises(UserError, match="cannot be read"):
        read_text(tmp_path)


def test_marks_of_joined_files_are_dropped(write):
    assert read_text(write({"a.txt": "\ufeffa\n\ufeffb\n"}) / "a.txt") == "a\nb\n"


def test_an_endless_line_is_refused(write, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_LENGTH", 100)
    with pytest.raises(UserError, match="line 2: longer than the limit"):
        list(text_blocks(write({"a.txt": "a\n" + "b" * 101}) / "a.txt"))


@given(
    lines=st.lists(st.text("ab é猫🐈\u2028\x85", max_size=12), min_size=1, max_size=12),
    encoding=st.sampled_from(["utf-8", "utf-16"]),
    chunk=st.integers(4, 40),
)
def test_blocks_hold_whole_numbered_lines_wherever_chunks_end(tmp_path_factory, lines, encoding, chunk):
    path = tmp_path_factory.mktemp("text") / "a.txt"
    path.write_bytes("".join(f"{line}\r\n" for line in lines).encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_BYTES", chunk)
        found = [
            pair for first, block in text_blocks(path) for pair in enumerate(block[:-1].split("\n"), first)
        ]
    assert found == list(enumerate(lines, 1))
