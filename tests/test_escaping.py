import html

from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from lilm_lightning.escaping import latex_text, markdown_text, printable

MARKUP = st.lists(st.sampled_from([*"\\`*_[]()<>#|&~!-+=.:;1a \n", "amp", "b>"])).map("".join)


def test_controls_are_spelt_out_and_every_script_is_kept():
    assert printable("a\x1b[2J\r\n\x9b\u202e\udcff") == r"a\x1b[2J\r\n\x9b\u202e\udcff"
    assert printable("a\n\tb\x07\r", keep_newlines=True) == "a\n\tb\\x07\\r"
    text = "👩\u200d🔬 日本\u3000語 a\u00a0b می\u200cرود"
    assert printable(text) == text


@settings(derandomize=True, deadline=None)
@given(MARKUP)
@example("1. a")
@example("- a")
@example("---")
@example("![a](b)")
def test_markdown_shows_the_text_as_it_is(text):
    text = text.strip(" ") or "a"
    render = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render
    shown, escaped = html.escape(printable(text)), markdown_text(text)
    assert render(escaped) == f"<p>{shown}</p>\n"
    assert f"<th>{shown}</th>" in render(f"| {escaped} |\n| - |")


def test_plain_names_stay_plain_and_addresses_make_no_link():
    for plain in ("val/bits_per_byte", "lr=3e-4 (best): -0.25", "-0.5", "bpe:300", "1.5"):
        assert markdown_text(plain) == plain
    assert markdown_text("https://a.b www.a.b me@a.b") == r"https\://a.b www\.a.b me\@a.b"


def test_latex_gets_no_command_option_or_ligature_from_a_name():
    assert latex_text("val/bits_per_byte 5% é") == r"val/bits\_per\_byte 5\% é"
    assert latex_text(r"\input{a}&$#") == r"\textbackslash{}input\{a\}\&\$\#"
    assert latex_text("[1] *a---b\n") == r"{[}1{]} {*}a-{}-{}-b\textbackslash{}n"
