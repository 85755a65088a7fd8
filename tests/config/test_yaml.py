import pytest
from hypothesis import given
from hypothesis import strategies as st

from cineloom import UserError
from cineloom.utils.config.parse import format_yaml, parse_yaml, read_yaml

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=12)
lookalikes = st.sampled_from(
    ["1e-4", "007", "no", "16:9", "2026-01-01", "null", "1_000", "0x10", ".5", "=", "<<"]
)
values = st.recursive(
    scalars | lookalikes,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=6) | lookalikes, inner, max_size=3)
    ),
    max_leaves=10,
)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("3E+2", 300.0),
        ("-.5", -0.5),
        ("600_000", 600000),
        ("no", False),
        ("007", "007"),
        ("16:9", "16:9"),
        ("2026-01-01", "2026-01-01"),
        ("2026_01_x", "2026_01_x"),
        ("{1: 32, '8': 4}", {"1": 32, "8": 4}),
        ("{a: &x {b: 1}, c: {<<: *x, d: 2}}", {"a": {"b": 1}, "c": {"b": 1, "d": 2}}),
    ],
)
def test_values_read_as_people_mean_them(text, value):
    found = parse_yaml(text, "test")
    assert found == value and type(found) is type(value)


@given(values)
def test_a_written_config_reads_back_the_same(value):
    assert parse_yaml(format_yaml({"key": value}), "test") == {"key": value}


@given(st.text(alphabet="ab1:-[]{},&*!<#|>'\"%@? \n\t.e", max_size=30))
def test_any_text_is_read_or_refused_by_name(text):
    try:
        parse_yaml(text, "some.yaml")
    except UserError as error:
        assert str(error).startswith("some.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_usual_encoding_and_line_end_reads(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("prompt: café\r\nsteps: 3\r\n".encode(encoding))
    assert read_yaml(tmp_path / "a.yaml") == {"prompt": "café", "steps": 3}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 50))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 100))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3\n", "line 3: 'a' is given twice"),
        ("a:\n\tb: 1\n", "line 2: YAML takes spaces here, not tabs"),
        ("a: [1\nb: 2\n", "line 2"),
        ("a: " + "[" * 5000, "more than 64 levels"),
        (CHAIN, "more than 64 levels"),
        (BOMB, "more than 200,000 values once aliases are expanded"),
        ("a: &a [*a]\n", "an alias refers to the value that holds it"),
        ("a: !!python/object/apply:os.getcwd []\n", "could not determine a constructor"),
        ("a: !!int x\n", "not valid YAML"),
        ("# nothing\n", "is empty"),
        ("- a\n", "should hold 'key: value' lines"),
        ("a: " + "x" * 4_000_000, "at most 4,000,000 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=f"bad.yaml.*{message}"):
        read_yaml(tmp_path / "bad.yaml")
