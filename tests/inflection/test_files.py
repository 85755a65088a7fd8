import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cineloom import UserError
from cineloom.modules.datasets.inflection.dataset import swap_stem
from cineloom.modules.datasets.inflection.examples import Example, Form
from cineloom.modules.datasets.inflection.files import find_splits, parse_inputs, read_examples

TABLE = "absetzen\tsetzten ab\tV;PST\nnull\tNA\tN;PL\nC#\tCafés\tN\n"
EXPECTED = [("absetzen", "setzten ab", ("V", "PST")), ("null", "NA", ("N", "PL")), ("C#", "Cafés", ("N",))]
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "padding": lambda text: text.replace("\t", " \t ").replace("\n", "\t\n").encode(),
    "quotes": lambda text: text.replace("V;PST", '"V;PST"').encode(),
    "title and header": lambda text: f"German verbs\n Lemma\tFORM\tTags\n{text}".encode(),
    "a header with another word": lambda text: f"infinitive\tform\ttags\n{text}".encode(),
    "commas": lambda text: ("lemma,form,tags\n" + text.replace("\t", ",")).encode(),
    "semicolons": lambda _: "".join(
        ["lemma;form;tags\n", *(f'{a};{b};"{";".join(t)}"\n' for a, b, t in EXPECTED)]
    ).encode(),
    "tags first": lambda _: "".join(f"{';'.join(t)}\t{a}\t{b}\n" for a, b, t in EXPECTED).encode(),
    "tags second": lambda _: "".join(f"{a}\t{';'.join(t)}\t{b}\n" for a, b, t in EXPECTED).encode(),
}


def spelt(path):
    examples = [row.example for row in read_examples(path)]
    return [("".join(e.characters), "".join(e.target), tuple(e.tags)) for e in examples]


def write_pair(folder, source, target):
    (folder / "train.src").write_text(source)
    (folder / "train.tgt").write_text(target)
    return folder / "train.src"


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, form):
    (tmp_path / "table").write_bytes(SAVED_AS[form](TABLE))
    assert spelt(tmp_path / "table") == EXPECTED


@pytest.mark.parametrize("name", ["train.src", "train.tgt", "train"])
def test_a_pair_has_several_source_forms_and_characters_of_several_code_points(tmp_path, name):
    write_pair(tmp_path, "g o <V;NFIN> # <PRS> g o e s # <PST>\n\nch a <N>\n", "w e n t\nch ch a\n")
    first, second = (row.example for row in read_examples(tmp_path / name))
    assert first.sources == (
        Form(("V", "NFIN"), ("g", "o")),
        Form(("PRS",), tuple("goes")),
        Form(("PST",), ()),
    )
    assert (first.target, second.target) == (tuple("went"), ("ch", "ch", "a"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("walk walked V;PST", "found 1 column"),
        ("walk\tV;PST", "found 2 columns"),
        ("a\tb\tc\td", "found 4 columns"),
        ("walk\t\tV;PST", "'form' is empty"),
        ("\twalked\tV;PST", "'lemma' is empty"),
        ("walk\twalked\t;", "'tags' is empty"),
        ("a" * 2000 + "\tb\tN", "over the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_line_names_its_file_and_number(tmp_path, line, cause):
    (tmp_path / "bad.tsv").write_text(f"{TABLE}\n{line}\n")
    with pytest.raises(UserError, match=rf"bad\.tsv, line 5: .*{cause}"):
        read_examples(tmp_path / "bad.tsv")


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("a <N>\nb <N>\n", "a\n", r"train\.src has 2 lines, but .*train\.tgt has 1"),
        ("a <N>\n", "a\nb\n", r"train\.src has 1 lines, but .*train\.tgt has 2"),
        ("a <N>\nb <N>\nc <N>\n", "a\n\nc\n", r"train\.tgt, line 2: is blank"),
        ("a <N>\n\nb <N>\nc <N>\n", "a\nb\n\nc\n", r"train\.src, line 2: is blank"),
        ("a <N>\nb <N\n", "a\nb\n", r"train\.src, line 2: '<N' is not a whole tag"),
        ("g o <V>\n", "went\n", r"train\.tgt, line 1: should have a space"),
        ("a <N>\n<N>\n", "a\nb\n", r"train\.src, line 2: has no characters"),
    ],
)
def test_a_broken_pair_is_an_error(tmp_path, source, target, message):
    with pytest.raises(UserError, match=message):
        read_examples(write_pair(tmp_path, source, target))


@pytest.mark.parametrize(
    ("header", "line", "unused"),
    [
        ("lemma\tform\ttags\tfrequency\n", "{0}\t{1}\t{2}\t12\n", "'frequency'"),
        ("lemma\tform\ttags\tnote\n", "{0}\t{1}\t{2}\t\n", "'note'"),
        ("\tSource\tMSD\tLemma\tform\n", "7\twiki\t{2}\t{0}\t{1}\n", "column 1, 'Source'"),
        ("", "{0}\t{1}\t{2}\t0.5\n", "column 4"),
    ],
)
def test_further_columns_are_named_and_not_read(tmp_path, caplog, header, line, unused):
    (tmp_path / "table").write_text(header + "".join(line.format(a, b, ";".join(t)) for a, b, t in EXPECTED))
    assert spelt(tmp_path / "table") == EXPECTED
    assert f"and not {unused}" in caplog.text


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("", "found 4 columns. A header can name"),
        ("lemma\tform\tx\ty\n", "no column 'tags'"),
        ("lemma\tform\tmsd\tfeats\n", "several columns could be the 'tags'"),
    ],
)
def test_four_columns_whose_roles_are_unclear_are_refused(tmp_path, header, cause):
    (tmp_path / "table").write_text(header + "eng\tgo\twent\tV;PST\n")
    with pytest.raises(UserError, match=cause):
        read_examples(tmp_path / "table")


def test_a_column_of_numbers_does_not_stand_in_for_the_forms(tmp_path):
    (tmp_path / "table").write_text("lemma\ttags\tfrequency\ngo\tV;PST\t12\n")
    with pytest.raises(UserError, match="no column 'form'"):
        read_examples(tmp_path / "table")


def test_tags_without_semicolons_are_found_in_their_column(tmp_path):
    (tmp_path / "a").write_text("Haus\tpos=N,case=DAT\tHäusern\ngo\tPST\twent\n")
    assert spelt(tmp_path / "a") == [("Haus", "Häusern", ("pos=N", "case=DAT")), ("go", "went", ("PST",))]
    (tmp_path / "b").write_text("tag\tform\tV;PST\nform\tforms\tN\n")
    assert len(spelt(tmp_path / "b")) == 2


def test_a_space_within_a_word_is_kept_in_a_pair(tmp_path):
    path = write_pair(tmp_path, " ".join("ab cd") + "   <V><PST>\n", " ".join("setzten ab") + "\n")
    assert spelt(path) == [("ab cd", "setzten ab", ("V", "PST"))]


def test_a_folders_files_are_told_apart_by_name(tmp_path):
    for name in ("train.src", "train.tgt", "deu.dev", "german-uncovered-test", "._train.src", "README"):
        (tmp_path / name).touch()
    found = {split: path.name for split, path in find_splits(tmp_path).items()}
    assert found == {"train": "train.src", "val": "deu.dev", "test": "german-uncovered-test"}
    (tmp_path / "eng.dev").touch()
    with pytest.raises(UserError, match="several 'val' files"):
        find_splits(tmp_path)


def test_every_form_of_input_gives_the_same_source_and_no_target():
    for text in ("go\tV;PST", "go\twent\tV;PST", "go\t\tV;PST", "g o <V> <PST>", "tags\tlemma\nV;PST\tgo"):
        (row,) = parse_inputs(text, "input")
        assert (row.example.sources, row.example.target) == ((Form(("V", "PST"), ("g", "o")),), ())


@given(st.text(' \t\n#;<>"abé', max_size=40))
def test_any_input_is_read_or_refused_with_its_place(text):
    try:
        rows = parse_inputs(text, "input")
    except UserError as error:
        assert str(error).startswith("input")
    else:
        assert rows and all(row.example.characters for row in rows)


def test_a_swapped_stem_keeps_the_affixes_and_is_the_same_on_both_sides():
    example = Example((Form(("V",), tuple("quatschen")),), tuple("gequatscht"))
    swapped = swap_stem(example, tuple("XYZ"), np.random.default_rng(0))
    assert ("".join(swapped.characters), "".join(swapped.target)) == ("quXYZchen", "gequXYZcht")
    irregular = Example((Form(("V",), tuple("go")),), tuple("went"))
    assert swap_stem(irregular, tuple("XYZ"), np.random.default_rng(0)) == irregular
