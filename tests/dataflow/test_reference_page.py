import runpy
from pathlib import Path


def test_the_reference_page_is_current():
    script = runpy.run_path(Path(__file__).parents[2] / "docs/reference.py")
    is_current = script["PAGE"].read_text() == script["page"]()
    assert is_current, "Run `python docs/reference.py`."
