"""Compressed text, Parquet, R tables, merged cells, and ambiguous files."""

import json

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

import pyomo_subset as ps
from pyomo_subset.cli import main
from pyomo_subset.cli.input.reader import read_table


def write_r_table(table, path, separator=" "):
    """Write as `write.table` does: quoted row names without a header, and escaped quotes."""

    def format_cell(cell):
        return '"{}"'.format(cell.replace('"', r"\"")) if isinstance(cell, str) else str(cell)

    rows = [list(table), *([str(i), *row] for i, row in enumerate(table.to_numpy().tolist(), 1))]
    path.write_text("".join(separator.join(map(format_cell, row)) + "\n" for row in rows))


def write_csv(table, path, **options):
    table.to_csv(path, index=False, **options)


def write_merged_cells(table, path):
    table.set_index(["origin", "gears", "weight"]).to_excel(str(path))


WRITERS = {
    **{f"t.csv.{suffix}": write_csv for suffix in ("gz", "bz2", "xz", "zip")},
    "t.csv.zst": lambda t, path: path.write_bytes(
        pa.compress(t.to_csv(index=False).encode(), "zstd")
    ),
    "t.parquet": lambda t, path: t.to_parquet(path),
    "indexed.parquet": lambda t, path: t.set_index("origin").to_parquet(path),
    "r.txt": write_r_table,
    "r.tsv": lambda t, path: write_r_table(t, path, "\t"),
    "single_quotes.csv": lambda t, path: write_csv(t, path, quotechar="'"),
    "escaped.csv": lambda t, path: write_csv(t, path, doublequote=False, escapechar="\\"),
    "merged.xlsx": write_merged_cells,
    "merged.ods": write_merged_cells,
}


@pytest.fixture
def table(cars):
    table = cars.sort_values(["origin", "gears"], ignore_index=True).drop(columns="turbo")
    table = table.replace({"origin": {"asia": 'the "far" east, asia'}})
    return table[["origin", "gears", "weight", "power", "noise", "mpg"]]


@pytest.fixture
def run_select(tmp_path, capsys):
    def run_select(content, *options):
        """Return the fit's fields, or the error message."""
        (tmp_path / "t.csv").write_text(content)
        status = main(["select", str(tmp_path / "t.csv"), "--target", "mpg", "--json", *options])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return run_select


@pytest.mark.parametrize("name", WRITERS)
def test_all_formats_parse_to_equal_tables(table, tmp_path, name):
    WRITERS[name](table, tmp_path / name)
    expected = table.set_axis(range(1, 81))
    pd.testing.assert_frame_equal(read_table(tmp_path / name).frame, expected, check_dtype=False)


def test_compare_reads_all_file_formats(table, tmp_path, monkeypatch):
    values = {}

    def fit_instances(instances, **_):
        for name, (X, y, options) in instances.items():
            values[name] = ps.best_subset(X, y, **options).value
        raise RuntimeError("skip the solver processes")

    monkeypatch.setattr("pyomo_subset.study.compare", fit_instances)
    names = ["t.csv.gz", "indexed.parquet", "r.txt", "merged.xlsx"]
    for name in names:
        WRITERS[name](table, tmp_path / name)
    main(["compare", *(str(tmp_path / name) for name in names), "--target", "mpg"])
    expected = pytest.approx(ps.best_subset(table, "mpg").value)
    assert values == dict.fromkeys(["t", "indexed", "r", "merged"], expected)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.xz", "t.csv.zip", "t.parquet"])
def test_truncated_file_raises_error(table, tmp_path, name):
    path = tmp_path / name
    WRITERS[name](table, path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match="cannot be"):
        read_table(path)


def test_tar_archive_is_rejected(table, tmp_path):
    write_csv(table, tmp_path / "t.tar.gz")
    with pytest.raises(ValueError, match="tar archive"):
        read_table(tmp_path / "t.tar.gz")


@pytest.mark.parametrize("label", ["'80s", "rock 'n' roll", "'a'b", r"C:\new", "5'"])
def test_apostrophes_and_backslashes_in_labels_are_data(table, tmp_path, label):
    table = table.replace({"origin": {'the "far" east, asia': label}})
    write_csv(table, tmp_path / "t.csv")
    assert list(read_table(tmp_path / "t.csv").frame.origin) == list(table.origin)


def test_merged_titles_and_headers_are_not_data(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["Survey"], ["site", "x", "y"], [None, "m", "kg"], ["a", 1, 2], [None, 3, 5]]:
        workbook.active.append(row)
    workbook.active.append(["b", 4])
    for cells in ("A1:C1", "A2:A3", "A4:A5", "B6:C6"):
        workbook.active.merge_cells(cells)
    workbook.save(tmp_path / "t.xlsx")
    columns = read_table(tmp_path / "t.xlsx").frame.to_dict("list")
    assert columns == {"site": ["a", "a", "b"], "x": [1, 3, 4], "y": [2, 5, 4]}


@pytest.mark.parametrize("line", [",,kg,kW,dB,mi/gal", "name,count,[kg],[kW],,", ",,(kg),,,"])
def test_units_row_is_skipped(table, run_select, line):
    content = table.to_csv(index=False).replace("\n", f"\n{line}\n", 1)
    assert run_select(content)["value"] == pytest.approx(ps.best_subset(table, "mpg").value)


@pytest.mark.parametrize("line", [",,2019,2020,2020,2021", "year,2019,2019,2019,2019,2019"])
def test_year_row_requires_data_row_option(table, run_select, line):
    content = table.to_csv(index=False).replace("\n", f"\n{line}\n", 1)
    assert "--data-row 3" in run_select(content)
    expected = ps.best_subset(table, "mpg").value
    assert run_select(content, "--data-row", "3")["value"] == pytest.approx(expected)


def test_na_among_codes_requires_missing_option(cars, run_select):
    cars = cars.replace({"origin": {"asia": "APAC", "europe": "EU", "usa": "NA", "zealand": "NZ"}})
    content = cars.to_csv(index=False)
    assert "--missing" in run_select(content)
    expected = ps.best_subset(cars, "mpg").value
    assert run_select(content, "--missing", "")["value"] == pytest.approx(expected)
    assert len(run_select(content, "--missing", "NA")["dropped"]) == sum(cars.origin == "NA")
    assert run_select(content, "--exclude", "origin")["dropped"] == []


def test_single_currency_amounts_parse_as_numbers(tmp_path):
    (tmp_path / "t.csv").write_text('a,b,c\n$1.50,(1),$2\n"($1,200.25)",(2),£3\n', "utf-8")
    columns = read_table(tmp_path / "t.csv").frame.to_dict("list")
    assert columns == {"a": [1.5, -1200.25], "b": ["(1)", "(2)"], "c": ["$2", "£3"]}


def test_long_integer_codes_in_file_remain_distinct(cars, run_select):
    content = cars.assign(gears=cars.gears + 10**17).to_csv(index=False)
    expected = ps.best_subset(cars, "mpg", categorical="gears").value
    assert run_select(content, "--categorical", "gears")["value"] == pytest.approx(expected)
