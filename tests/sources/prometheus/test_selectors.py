import pytest

from gpuledger.sources.prometheus.selectors import quoted, read_matcher


@pytest.mark.parametrize("text", ["", 'a"b', "é\\n\n\x01f", r"(?i:a\.b|\x{2d}\d)", "\\"])
def test_a_matcher_gives_back_the_text_that_was_quoted(text):
    assert read_matcher(f"a=~{quoted(text)}") == ("a", "=~", text)


@pytest.mark.parametrize(
    ("string", "text"), [(r"'it\'s'", "it's"), (r'"\x41b\101\u00e9"', "AbAé"), (r"`\d\n`", r"\d\n")]
)
def test_every_kind_of_string_is_read(string, text):
    assert read_matcher(f"a={string}")[2] == text


def test_an_escape_that_is_cut_short_is_refused():
    with pytest.raises(ValueError, match="escape"):
        read_matcher(r'a="\x4"')
