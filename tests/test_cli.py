import io
import unicodedata

import numpy as np
import pandas as pd
import pytest

from jlrs._cli import main


def test_fit_prints_the_summary_and_named_pairs(capsys):
    assert main(["fit", "lesmis", "--rank", "2"]) == 0
    out = capsys.readouterr().out
    assert "converged" in out and "intercept" in out and "Gavroche" in out and "inf" not in out


def test_bad_input_is_one_line(capsys):
    assert main(["fit", "karate", "--rank", "99"]) == 2
    assert capsys.readouterr().err.startswith("jlrs: rank is 99")


NAMES = ["Côte d'Ivoire", "NA", "=1+1", "Türkiye"]
VALUES = np.outer([1, 2, 3, 4], [1.5, 2, 3]) + np.random.default_rng(0).normal(size=(4, 3)).round(2) / 10
CLEAN = "row,col,value\n" + "".join(
    f"{NAMES[i]},{j:02},{VALUES[i, j]:.3f}\n" for i in range(4) for j in range(3)
)


def fit_text(text, folder, *flags):
    (folder / "in.csv").write_bytes(text.encode())
    model = ["--rank", "1", "--absent", "missing", "--ridge", "0", "--no-intercept", "--top", "0"]
    code = main(["fit", str(folder / "in.csv"), *model, "--out", str(folder / "out.csv"), *flags])
    return (folder / "out.csv").read_text(encoding="utf-8-sig") if code == 0 else None


def test_csv_output_is_the_truncated_svd_and_its_labels_stay_text(tmp_path):
    table = pd.read_csv(io.StringIO(fit_text(CLEAN, tmp_path)), keep_default_na=False, dtype={"col": str})
    U, s, Vt = np.linalg.svd(VALUES)
    found = table.pivot(index="row", columns="col", values="estimate")
    expected = s[0] * np.outer(U[:, 0], Vt[0])
    np.testing.assert_allclose(
        found.loc[["Côte d'Ivoire", "NA", "'=1+1", "Türkiye"], ["00", "01", "02"]], expected
    )


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\nNA", "\n\n,,\nNA") + "\n\n",
        CLEAN.replace(",", ", "),
        CLEAN.replace("row,col,value", "Row,Col,VALUE"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace(",", "|"),
        CLEAN.replace("\n", "\r"),
        "".join('"' + line.replace(",", '";"') + '"\n' for line in CLEAN.splitlines()),
    ],
    ids=[
        "semicolons",
        "tabs",
        "bom",
        "crlf",
        "blank rows",
        "spaces",
        "capitals",
        "decomposed accents",
        "bars",
        "cr",
        "quotes",
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    assert fit_text(text, tmp_path) == fit_text(CLEAN, tmp_path)


@pytest.mark.parametrize(
    ("text", "cause", "flags"),
    [
        (CLEAN.replace(",", ";").replace(".", ","), "--decimal", ["--decimal", ","]),
        ("Survey of 2020\n" + CLEAN, "title", ["--skip-rows", "1"]),
    ],
    ids=["decimal commas", "title"],
)
def test_ambiguous_files_name_the_cause_and_the_flag_mends_them(text, cause, flags, tmp_path, capsys):
    assert fit_text(text, tmp_path) is None and cause in capsys.readouterr().err
    assert fit_text(text, tmp_path, *flags) == fit_text(CLEAN, tmp_path)


def test_a_total_line_is_refused(tmp_path, capsys):
    assert fit_text(CLEAN + f"Total,all,{VALUES.sum():.3f}\n", tmp_path) is None
    assert "Line 14 is the total" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--encoding", "ansi"], "cp1252"), (["--row", "value"], "three different columns")]
)
def test_flags_that_cannot_work_are_explained(flags, cause, tmp_path, capsys):
    assert fit_text(CLEAN, tmp_path, *flags) is None and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("".join('"' + line.replace(",", '"\t"') + '"\n' for line in CLEAN.splitlines()), ["--sep", r"\t"]),
        (
            CLEAN.replace("row,col,value", "member,bill,yes").replace(",", "|"),
            ["--row", "member", "--col", "bill", "--value", "yes"],
        ),
        (CLEAN.replace("value", '"share\nof votes"'), ["--value", "share of votes"]),
    ],
    ids=["a tab as typed", "bars beside repeated letters", "a line break in the header"],
)
def test_headers_and_separators_are_read(text, flags, tmp_path):
    assert fit_text(text, tmp_path, *flags) == fit_text(CLEAN, tmp_path)


@pytest.mark.parametrize("command", [["fit", "--absent", "missing"], ["impute"]], ids=lambda words: words[0])
@pytest.mark.parametrize("out", ["~/in.csv", "~/hard link"])
def test_the_input_is_never_overwritten(command, out, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "in.csv").write_bytes(CLEAN.encode())
    (tmp_path / "hard link").hardlink_to(tmp_path / "in.csv")
    assert main([*command, str(tmp_path / "in.csv"), f"--out={out}"]) == 2
    assert "overwrite" in capsys.readouterr().err and (tmp_path / "in.csv").read_bytes() == CLEAN.encode()


def test_a_terminal_that_cannot_show_a_label_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert "Türkiye" in fit_text(CLEAN, tmp_path, "--top", "12")
    assert rb"T\xfcrkiye" in terminal.buffer.getvalue()
