from pathlib import Path

from factlab.reports import list_runs


def test_list_shows_other_runs_beside_corrupt_one(make_run, report):
    assert "holds no runs" in report("list").stderr
    make_run("uu", training_settings={})
    make_run("uu", tilt="t")
    Path(f"runs/bad/results/{make_run('bad').key}.json").write_text("{")
    output = report("list").stdout
    assert "uu, seed 0, 6 steps   paper† paper+tilt†" in output
    assert "runs/bad/results/lama-paper-" in output
    assert sorted(list_runs().query("run == 'uu'")["tilt"]) == [False, True]
