from xml.etree import ElementTree

import pytest

from bidwright.tasks.report import charts


def render_label(label):
    figure = charts.create_figure(2)
    figure.subplots().set_yticks([0], [label])
    return charts.render_picture(figure, "").data


def list_svg_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("label", ["广告 광고 विज्ञापन إعلان", "</text><script>x</script> --> &amp; $\\bad{$"])
def test_svg_keeps_label_as_text_and_is_deterministic(label):
    assert label in list_svg_texts(render_label(label))
    assert render_label(label) == render_label(label)


def test_svg_replaces_control_characters():
    assert "a\ufffdb" in list_svg_texts(render_label("a\x1bb"))
