import re
from pathlib import Path

PAGE = (Path(__file__).parents[3] / "docs" / "distributions.md").read_text(encoding="utf-8")


def test_the_examples_run_and_print_what_the_page_says(capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), {})
    printed = capsys.readouterr().out.strip()
    assert printed and f"# {printed};" in PAGE
