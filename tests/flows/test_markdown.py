import html

import pyarrow as pa
import pytest
from markdown_it import MarkdownIt

from bidwright.flows.markdown import render_section
from bidwright.tasks.report.blocks import HeadlineMetric, Picture, Section, Table

TEXTS = ["<b>x", "a|b", "*x* _y_ `z` ~~w~~", "[a](b) ![c](d)", "&amp; \\*", "# x", "- x", "1. x", "---", "> x", "$a$"]


@pytest.mark.parametrize("text", TEXTS)
def test_markup_in_user_text_is_escaped(text):
    def render_html(content):
        blocks = [content, Table(content, pa.table({content: [content]}))]
        section = Section(content, blocks, [HeadlineMetric(content, content, content)], [content])
        return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(render_section(section))

    assert render_html(text) == render_html("PLAIN").replace("PLAIN", html.escape(text, quote=False))


def test_numbers_are_formatted_and_pictures_are_inline():
    table = Table("T", pa.table({"gain": [0.068, None]}), {"gain": ".1%"})
    text = render_section(Section("S", [table, Picture("A chart", b"abc")]))
    assert "| gain |\n| --- |\n| 6.8% |\n|  |" in text
    assert "![A chart](data:image/png;base64,YWJj)" in text
