import pytest

from skysift.demo import demo


def test_the_demo_finds_sources_and_bubbles_and_runs_twice(cli, tmp_path):
    story = demo(tmp_path / "here")
    bubbles = story["bubbles"]

    assert story["sources_found"] == 12
    assert bubbles["rejected"] < 0.001 * bubbles["pixels"]
    assert bubbles["inside"] == pytest.approx(bubbles["simulated"], rel=0.25)
    assert abs(bubbles["outside"]) < 0.05 * bubbles["simulated"]

    report = tmp_path / "here" / "report.html"
    assert cli("demo", "here").stdout.strip().endswith(str(report))
    assert "The search found 12 sources" in report.read_text()
