"""Results saved in a released format keep opening. Never edit these lines: add new versions."""

import json

from pyomo_subset import study

VERSION_1_LINE = (
    '{"format": "pyomo_subset.study/1", "solver": "scip", "formulation": "log", "link": "sos1", '
    '"sos1_size": null, "big_m": null, "strengthen": null, "instance": "plain", '
    '"criterion": "aic", "fixed_size": null, "keep": null, "max_size": null, "method": "scip", '
    '"options": {"include": ["a"]}, "seed": 0, "threads": 1, "tag": null, "time_limit": 30.0, '
    '"memory_limit": null, "problem": "0a", "run": "1b", "status": "time_limit", "value": -6.5, '
    '"bound": -7.0, "gap": 0.5, "rss": 40.5, "size": 2, "selected": ["a", "b"], "nodes": 12, '
    '"time": 30.1, "build_time": 0.1, "solve_time": 30.0, "cuts": ["incumbent"], "calls": 1, '
    '"peak_memory": 165.1, "wall_time": 30.2, "versions": {"pyomo": "6.11.0"}, '
    '"machine": "Linux x86_64", "finished": "2027-01-02T12:00:00+00:00"}\n'
)


def test_read_results_loads_every_version_1_field(tmp_path):
    (tmp_path / "runs.jsonl").write_text(VERSION_1_LINE)
    (row,) = study.read_results(tmp_path).to_dict("records")
    expected = {
        name: value for name, value in json.loads(VERSION_1_LINE).items() if value is not None
    }
    del expected["format"]
    assert {name: row[name] for name in expected} == expected
