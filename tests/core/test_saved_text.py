import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferry.core.text import EncodingError, decode

PROMPTS = [
    "a",
    "What is a ferry?\r\n",
    "Où est le café ? 🚢",
    "Паром",
    "नौका क्या है?",
    "เรือข้ามฟาก",
    "ما هي العبارة",
    "渡船是什么？一种船。",  # noqa: RUF001
    "フェリーとは何ですか。",
    "여객선이란 무엇입니까?",
    "第一 ferry " * 900,
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_prompt_that_begins_with_a_latin_letter_needs_no_mark(encoding):
    prompts = [f"Q{each}" for each in PROMPTS] + ["a"]
    assert [decode(each.encode(encoding)) for each in prompts] == prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "gb18030"])
def test_any_prompt_is_read_once_its_encoding_is_named(encoding):
    assert [decode(each.encode(encoding), encoding) for each in PROMPTS] == PROMPTS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("prompt", PROMPTS[3:])
def test_a_line_of_another_script_with_no_mark_is_refused_rather_than_misread(prompt, encoding):
    with pytest.raises(EncodingError):
        decode(f"{prompt}\n".encode(encoding))


@given(
    st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
)
def test_any_text_is_read_by_its_mark(text, encoding):
    assert decode(f"\ufeff{text}".encode(encoding)) == text


@given(
    st.text(st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters="\ufeff"))
)
def test_utf8_is_never_taken_for_anything_else(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\r\ncafé".encode("cp1252"), "Line 2 isn't UTF-8"),
        ("“déjà vu”".encode("cp1252"), "Line 1 isn't UTF-8"),
        ("渡船是什么？一种运送乘客的船。".encode("gbk"), "isn't UTF-8"),  # noqa: RUF001
        ("Что такое паром, и зачем он?".encode("cp1251"), "isn't UTF-8"),
        ("one\ntwo".encode("utf-16")[:-1], "Line 2 isn't UTF-16"),
        ("The ferry (渡船) is what the men there are on.".encode() + b"\xe9x", "isn't UTF-8"),
        (b"The first line is fine.\nThe second\0 is not.\n", "Line 2 holds NUL"),
    ],
)
def test_other_encodings_are_refused_rather_than_misread(content, message):
    with pytest.raises(EncodingError, match=message):
        decode(content)
