import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pyomo_subset.cli.input import cells, headers
from pyomo_subset.cli.input.reader import read_table


@pytest.fixture
def table(cars):
    table = cars.drop(columns="turbo").rename(columns={"power": "Puissance réelle"})
    table.loc[3, "noise"] = np.nan
    table.loc[4, "origin"] = 'a "far", far; land'
    return table.astype({"gears": float}).set_axis(range(1, 81))


def format_csv(table, **options):
    return table.to_csv(**{"index": False, "lineterminator": "\n", **options})


def insert_line(content, index, line):
    lines = content.splitlines()
    lines.insert(index, line)
    return "\n".join(lines)


def add_thousands_separators(table, separator):
    return table.assign(weight=[f"{w:,.0f}".replace(",", separator) for w in table.weight])


CSV_VARIANTS = {
    "plain": format_csv,
    "semicolons and decimal commas": lambda t: format_csv(t, sep=";", decimal=","),
    "tabs and decimal commas": lambda t: format_csv(t, sep="\t", decimal=","),
    "quoted decimal commas": lambda t: format_csv(t, decimal=","),
    "aligned": lambda t: format_csv(t, sep=" ", na_rep="NA").replace(" ", "   "),
    "pipes": lambda t: format_csv(t, sep="|"),
    "BOM and CRLF": lambda t: "\ufeff" + format_csv(t, lineterminator="\r\n"),
    "CR": lambda t: format_csv(t, lineterminator="\r"),
    "mixed line ends": lambda t: format_csv(t).replace("\n", "\r\n", 9),
    "all quoted": lambda t: format_csv(t, quoting=csv.QUOTE_ALL),
    "title": lambda t: "Cars, 2024\n\n" + format_csv(t),
    "padded title": lambda t: "Cars;;;;;\n;;;;;\n" + format_csv(t, sep=";", decimal=","),
    "sep line": lambda t: "sep=;\n" + format_csv(t, sep=";"),
    "group names": lambda t: "Size,,Other,,,\n" + format_csv(t),
    "units": lambda t: insert_line(format_csv(t), 1, "kg,kW,-,,,mi/gal"),
    "empty rows": lambda t: (
        insert_line(insert_line(format_csv(t), 5, ",,,,,"), 9, "  ") + "\n\n,,,,,\n"
    ),
    "footnote": lambda t: format_csv(t) + "\nSource: a survey\n",
    "totals": lambda t: (
        format_csv(t)
        + format_csv(
            t.sum(numeric_only=True).to_frame().T.reindex(columns=t.columns).assign(weight="Total"),
            header=False,
        )
    ),
    "padded names": lambda t: format_csv(t.rename(columns=lambda name: f" {name}\xa0")),
    "decomposed accents": lambda t: format_csv(t).replace("é", "e\u0301"),
    "trailing separator": lambda t: format_csv(t).replace("\n", ",\n"),
    "row labels": lambda t: format_csv(t, index=True),
    "NA": lambda t: format_csv(t, na_rep="NA"),
    "spreadsheet error": lambda t: format_csv(t, na_rep="#DIV/0!"),
    "typographic minus": lambda t: format_csv(t).replace("-", "\u2212"),
    "thousands commas": lambda t: format_csv(add_thousands_separators(t, ",")),
    "thousands points": lambda t: format_csv(
        add_thousands_separators(t, "."), sep=";", decimal=","
    ),
    "thousands spaces": lambda t: format_csv(
        add_thousands_separators(t, "\u202f"), sep=";", decimal=","
    ),
}


def assert_tables_equal(actual, table):
    pd.testing.assert_frame_equal(actual.set_axis(table.index), table, check_dtype=False)


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, file_encoding="utf-8", **options):
        (tmp_path / "t.csv").write_bytes(content.encode(file_encoding))
        return read_table(tmp_path / "t.csv", **options)

    return read_content


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_parse_to_equal_tables(table, read_content, variant):
    assert_tables_equal(read_content(CSV_VARIANTS[variant](table)).frame, table)


def test_skipped_lines_are_reported(table, read_content):
    assert read_content(format_csv(table)).notes == ()
    for variant, line in {"title": 3, "units": 2, "totals": 82, "footnote": 83}.items():
        assert f"line {line}" in " ".join(read_content(CSV_VARIANTS[variant](table)).notes)


def test_workbook_sheet_selection_and_errors(table, tmp_path):
    path = tmp_path / "t.XLSX"
    workbook = openpyxl.Workbook()
    for row in [["Cars"], [], list(table), *table.replace({np.nan: None}).to_numpy().tolist()]:
        workbook.active.append([None, *row])
    workbook.create_sheet("notes").append(["Exported", 2024])
    workbook.save(path)
    assert_tables_equal(read_table(path).frame, table)
    workbook.copy_worksheet(workbook.active)
    workbook.save(path)
    with pytest.raises(ValueError, match="--sheet"):
        read_table(path)
    assert_tables_equal(read_table(path, sheet="Sheet").frame, table)
    path.write_text("a,b")
    with pytest.raises(ValueError, match="cannot be read as a workbook"):
        read_table(path)


def test_quote_after_dialect_sample_is_parsed(read_content):
    frame = read_content("a,b\n" + "1,x\n" * 9000 + '2,"y, z"\n').frame
    assert list(frame.b.unique()) == ["x", "y, z"]


def test_labels_are_not_parsed_as_numbers_or_missing_values(read_content):
    frame = read_content("a,b,c,y\n1_2,None,NA,1\n1_3,-,EU,2\n", missing=["?"]).frame
    assert frame.iloc[:, :3].to_numpy().tolist() == [["1_2", "None", "NA"], ["1_3", "-", "EU"]]


def test_level_named_total_is_not_skipped(read_content):
    assert len(read_content("kind,y\na,1\nb,2\na,4\nb,3\nTotal,5\n").frame) == 5


@pytest.mark.parametrize(
    ("content", "option", "reader_options", "expected"),
    [
        ("x;y\n1,234;5\n2,500;6\n", "--decimal", {"decimal": ","}, 1.234),
        ("x;y\n1.234;5\n980;6\n", "--decimal", {"decimal": ","}, 1234),
        ("x\ty\n1.234\t5\n980\t6\n", "--decimal", {"decimal": "."}, 1.234),
        ('x,y\n"1,234",5\n980,6\n', "--decimal", {"decimal": "."}, 1234),
        ('x,y\n1.5,"1,2"\n2.5,3\n', "--decimal", {"decimal": "."}, 1.5),
        ("2019,2020\n7,8\n9,10\n", "--header-row", {"header_row": 1}, 7),
    ],
)
def test_ambiguous_file_error_names_required_option(
    read_content, content, option, reader_options, expected
):
    with pytest.raises(ValueError, match=option):
        read_content(content)
    assert read_content(content, **reader_options).frame.iloc[0, 0] == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_encoding_option(table, read_content, encoding):
    with pytest.raises(ValueError, match="--encoding"):
        read_content(format_csv(table), encoding)
    assert_tables_equal(read_content(format_csv(table), encoding, encoding=encoding).frame, table)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("a,b\n", "no rows"),
        ("1,2,x\n3,4,y\n5,6,x\n", "no header"),
        ("a,b,a\n1,2,3\n4,5,6\n", "two columns are named 'a'"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3 has 2 fields"),
        ("a,b,c\n1,2,3\n4,5,6,7\n6,7,8\n", "line 3 has 4 fields"),
        ('a,b,c\n1,2,x\n4,5,"y\n6,7,z\n', "quotation marks"),
        ("a\n1\n2\n", "single column"),
        pytest.param("a" * 300_000, "line 1: field larger", id="one long line"),
    ],
)
def test_malformed_file_error_names_cause(read_content, content, message):
    with pytest.raises(ValueError, match=message):
        read_content(content)


@pytest.mark.parametrize("row_count", [511, 512, 513, 1023, 1024, 1025, 1537])
def test_chunked_reading_preserves_all_rows(read_content, row_count):
    body = "".join(f"{i},a\x1fb\n" if i == 7 else f"{i},c\n" for i in range(row_count))
    frame = read_content(f"x,kind\n{body}{sum(range(row_count))},Total\nThe end\n").frame
    assert list(frame.x) == list(range(row_count))
    assert list(frame.kind[6:9]) == ["c", "a b", "c"]


def test_numeric_missing_marker_matches_by_value(read_content, tmp_path):
    frame = read_content("x;y\n-999,0;1.\n2,5;-999\n3;4.\n", missing=["-999"]).frame
    assert frame.fillna(0).to_numpy().tolist() == [[0, 1], [2.5, 0], [3, 4]]
    frame.fillna(-999).to_excel(tmp_path / "t.xlsx", index=False)
    assert read_table(tmp_path / "t.xlsx", missing=["-999"]).frame.equals(frame)


LONG_ROW_COUNT = 4200


@pytest.mark.parametrize(("delimiter", "decimal"), [(",", "."), (";", ",")])
def test_long_columns_round_trip_exactly(read_content, monkeypatch, delimiter, decimal):
    monkeypatch.setattr(cells, "_BATCH_CHUNK_COUNT", 3)
    bits = np.random.default_rng(0).integers(0, 0x7FF << 52, LONG_ROW_COUNT)
    values = bits.view(float) % 1e15
    table = pd.DataFrame({"x": values, "y": -values})
    table.loc[[0, 100, LONG_ROW_COUNT - 1], "y"] = np.nan
    frame = read_content(format_csv(table, sep=delimiter, decimal=decimal)).frame
    np.testing.assert_array_equal(frame, table)


@pytest.mark.parametrize(
    ("other_cell", "last_cell", "expected"),
    [
        ("1", "-nan", [1, np.nan]),
        ("1", "#DIV/0!", [1, np.nan]),
        ("1", "2\xa0", [1, 2]),
        ("1", "9007199254740993", [1, 9007199254740993]),
        ("1", "2x", ["1", "2x"]),
        ("1", "True", ["1", "True"]),
        ("True", "False", [1, 0]),
        ("0.5", '"1,234.5"', [0.5, 1234.5]),
        ("$1.50", "($2.50)", [1.5, -2.5]),
    ],
)
def test_last_cell_of_long_column_is_converted(read_content, other_cell, last_cell, expected):
    content = "x,y\n" + f"0,{other_cell}\n" * LONG_ROW_COUNT + f"0,{last_cell}\n"
    np.testing.assert_equal(read_content(content).frame.y.tolist()[-2:], expected)


def test_header_detection_classifies_few_cells_per_column(read_content, monkeypatch):
    classified_cells, is_number = [], headers.is_number
    monkeypatch.setattr(headers, "is_number", lambda c: classified_cells.append(c) or is_number(c))
    frame = read_content(format_csv(pd.DataFrame(np.ones((30, 200))).add_prefix("x"))).frame
    assert frame.shape == (30, 200)
    assert 0 < len(classified_cells) < 2 * 200
