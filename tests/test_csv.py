"""CSV files as people save them give the values of a clean one, or a message that names the cause."""

import gzip
import os
import threading
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from jlrs._data.csv_files import Options, read_long, read_wide

NAMES, VALUES = ["Côte d'Ivoire", "NA", "=1+1", "Türkiye"], [0.5, 12.125, -3.0, 1500.25]
CLEAN = "row,col,value\n" + "".join(f"{name},0{j},{VALUES[j]}\n" for j, name in enumerate(NAMES))
LINES = [[name, f"0{j}", VALUES[j]] for j, name in enumerate(NAMES)]


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "in.csv").write_bytes(text.encode(encoding))
        return tmp_path / "in.csv"

    return write


def lines(path, names=("row", "col", "value"), **options):
    return read_long(path, Options(**options), *names).to_numpy().tolist()


def quoted(sep):
    return "".join('"' + line.replace(",", f'"{sep}"') + '"\n' for line in CLEAN.splitlines())


SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\nNA", "\n\n,,\nNA") + "\n\n",
    "spaces": CLEAN.replace(",", ", "),
    "closing commas": CLEAN.replace("\n", ",\n").replace("value,", "value"),
    "capitals": CLEAN.replace("row,col,value", "Row,Col,VALUE"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "a minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "quotes": quoted(";"),
    "quotes and tabs": quoted("\t"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(text, file):
    assert lines(file(text)) == LINES


def test_headers_compression_and_pipes(file, tmp_path):
    for header, names in (
        ("member|bill|yes", ("member", "bill", "yes")),
        ('a|b|"c\nd, e"', ("a", "b", "c d, e")),
    ):
        assert lines(file(CLEAN.replace(",", "|").replace("row|col|value", header)), names) == LINES
    (tmp_path / "in.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert lines(tmp_path / "in.csv.gz") == LINES
    if hasattr(os, "mkfifo"):
        os.mkfifo(pipe := tmp_path / "pipe")
        threading.Thread(target=pipe.write_bytes, args=(CLEAN.encode(),), daemon=True).start()
        assert lines(pipe) == LINES


@pytest.mark.parametrize("names", [['"Weird Al" Yankovic', "b"], ['"Heroes', "b"], ['"Heroes', '12"']])
def test_between_tabs_a_cell_may_start_with_a_quote(names, file):
    text = "row\tcol\tvalue\n" + "".join(f"{name}\tx\t1\n" for name in names)
    assert lines(file(text)) == [[name, "x", 1] for name in names]


@pytest.mark.parametrize(
    ("text", "cause", "options"),
    [
        (CLEAN.replace(",", ";").replace(".", ","), '--decimal ","', {"decimal": ","}),
        ("Survey of 2020\n" + CLEAN, "--skip-rows", {"skip_rows": 1}),
        (CLEAN.replace(",", ":"), "--sep", {"sep": ":"}),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(text, cause, options, file):
    with pytest.raises(ValueError, match=cause):
        lines(file(text))
    assert lines(file(text), **options) == LINES


def both_readers(path, **options):
    yield lambda: [line[2] for line in lines(path, **options)]
    yield lambda: read_wide(path, Options(**options), (), None).values["value"].tolist()


@pytest.mark.parametrize(
    ("sep", "cells", "mark", "expected"),
    [
        (";", ["950", "1.200", "12.500"], ".", [950, 1200, 12500]),
        (";", ["1.950", "1.200", "12.500"], ".", [1950, 1200, 12500]),
        ("\t", ["950", "1.200", "12.500"], ".", [950, 1200, 12500]),
        (";", ["1.200.000", "1.200,5", "12"], ".", [1200000, 1200.5, 12]),
        (",", ['"1,200"', "950", '"12,500"'], ",", [1200, 950, 12500]),
        (",", ['"1,20,000.5"', "950", "3"], ",", [120000.5, 950, 3]),
        (",", ["1 236", "12 500", "1\N{NO-BREAK SPACE}000"], " ", [1236, 12500, 1000]),
        (";", ["1'236", "12’500", "7.5"], "'", [1236, 12500, 7.5]),
    ],
)
def test_a_thousands_mark_is_asked_for_and_never_taken_for_a_decimal_one(sep, cells, mark, expected, file):
    path = file(
        "".join(
            sep.join(line) + "\n"
            for line in zip(["row", *"abc"], ["col", *"xyx"], ["value", *cells], strict=True)
        )
    )
    for reader in both_readers(path):
        with pytest.raises(ValueError, match=f'Line [23] has .*--thousands "[{mark}]"'):
            reader()
    assert all(reader() == expected for reader in both_readers(path, thousands=mark))


def test_a_spreadsheets_exponents_are_numbers(file):
    for reader in both_readers(file("row,col,value\na,x,6.15E+01\nb,x,2.50E-01\nc,x,1e3\n")):
        assert reader() == [61.5, 0.25, 1000]


def test_three_decimals_are_decimals_where_the_file_or_an_option_shows_it(file):
    for text, options in (
        ("a,x,1.200\nb,x,12.500", {}),
        ("a;x;1.200\nb;x;12.5", {}),
        ("a;x;1.200\nb;x;12.500", {"decimal": "."}),
    ):
        path = file(text[1].join(["row", "col", "value\n"]) + text)
        assert all(reader() == [1.2, 12.5] for reader in both_readers(path, **options))
    with pytest.raises(ValueError, match="'1,2' in column 'value', which is not a number"):
        lines(file("row;col;value\na;x;1,2"), thousands=",")


@pytest.mark.parametrize("form", ["{} €", "${}", "{}%", "{} kg", "{} EUR", "{}kg", "{}°C", "USD {}", "({})"])
def test_a_unit_is_named(form, file):
    for reader in both_readers(
        file("row,col,value\n" + "".join(f"a,{j},{form.format(12 + j)}\n" for j in range(4)))
    ):
        with pytest.raises(ValueError, match="Line 2 has .*without units"):
            reader()


def test_codes_dates_doses_and_gaps_of_a_wide_table(file):
    text = "zip,day,dose,sick,age\n" + "01234,01.03.2020,10 mg,TRUE,40\n98765,,20 mg,false,NA\n" * 3
    found = read_wide(file(text), Options(), (), None)
    assert found.values.iloc[0].tolist() == ["01234", "01.03.2020", "10 mg", True, 40] and found.dates == [
        "day"
    ]
    assert found.values.iloc[1].isna().tolist() == [False, True, False, False, True]
    assert np.isnan(read_wide(file(text.replace("NA", "-9")), Options(), (), ["-9"]).values.age.iloc[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Exported: today\n# By: me\na,b\n1,2\n3,5\n", "skip-rows"),
        ("1.5,2\n3,5\n4,1\n", "needs a header"),
        ("a,b\n", "lines below it"),
        ("a,b\n1,2\n3,5,7\n", "Line 3 .* has 3 cells"),
        ("a,b\nx,2\ny,5\nSource: survey,\n", "Line 4 is a note"),
        ("a,b\nx,2\ny,5\nTotal,7\n", "Line 4 is the total"),
        ("a,b\nx,20.2\ny,50.4\nAll,71\n", "Line 4 is the total"),
        ('a,b\nx,1\n"y,2\nz,3\n', "every quote closed"),
        ("a,b\nEU,2\nNA,5\nAS,7\n", "NA may be a code"),
        ("a,b\n250,2\n401,5\nV70,7\n", "Line 4 has 'V70'.*--loss"),
    ],
)
def test_what_a_wide_table_cannot_mean_is_named(text, message, file):
    with pytest.raises(ValueError, match=message):
        read_wide(file(text), Options(), (), None)


def test_what_a_long_table_cannot_mean_is_named(file):
    for call, message in (
        (lambda: lines(file(CLEAN + f"Total,all,{sum(VALUES)}\n")), "Line 6 is the total"),
        (lambda: lines(file(CLEAN + ",a,1\n")), "Line 6 has no label"),
        (lambda: lines(file(CLEAN, "cp1252")), "pass --encoding"),
        (lambda: lines(file(CLEAN), encoding="ansi code"), "usually cp1252"),
        (lambda: lines(file(CLEAN), ("value", "col", "value")), "three different columns"),
        (lambda: lines(file(CLEAN), decimal=",", thousands=","), "different marks"),
        (lambda: lines(Path("book.xlsx")), "save the sheet as CSV"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_names_that_look_like_separators_or_totals_are_names(file):
    assert lines(file(CLEAN.replace("value", "a|b; c")), ("row", "col", "a|b; c")) == LINES
    assert lines(file("row,col,value\nBP,x,1\nShell,x,2\nTotalEnergies,x,3\n"))[-1] == [
        "TotalEnergies",
        "x",
        3,
    ]


@pytest.mark.parametrize("name", ["in.csv.gz", "in.zip", "in.csv.xz"])
def test_a_broken_archive_is_named(name, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(CLEAN.encode())[:40])
    with pytest.raises(ValueError, match=f"Cannot read .*{name}"):
        lines(tmp_path / name)
