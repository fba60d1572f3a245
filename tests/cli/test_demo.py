import csv
import sys
from pathlib import Path


def test_the_demo_runs_offline_and_again(run, monkeypatch):
    monkeypatch.setattr(sys.modules["dubito.cli.demo"], "_FRAMES", 3)
    monkeypatch.setattr("socket.socket.connect", None)
    for _ in range(2):
        assert "dubito-demo/report.html" in run("demo")
    rows = list(csv.DictReader(Path("dubito-demo/summary.csv").read_text().splitlines()))
    assert [row["frame"] for row in rows] == ["0", "1", "2"] and all(float(row["risk"]) > 0 for row in rows)
