from scripts import operator_reference


def test_the_page_is_up_to_date():
    text = operator_reference.PAGE.read_text(encoding="utf-8")
    assert text == operator_reference.render(), "run python -m scripts.operator_reference"
