import contextlib
import io
import os

import numpy as np
import pandas as pd
import pytest

from jlrs._cli import main


@pytest.mark.long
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
MODEL = ["--rank", "1", "--absent", "missing", "--ridge", "0", "--no-intercept", "--top", "0"]


def fit_text(text, folder, *flags):
    (folder / "in.csv").write_bytes(text.encode())
    code = main(["fit", str(folder / "in.csv"), *MODEL, "--out", str(folder / "out.csv"), *flags])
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
    ("text", "cause", "flags"),
    [
        (CLEAN.replace(",", ";").replace(".", ","), "--decimal", ["--decimal", ","]),
        ("Survey of 2020\n" + CLEAN.replace(",", "\t"), "title", ["--skip-rows", "1", "--sep", r"\t"]),
        (CLEAN.replace(",", ";"), '--thousands "." or --decimal "."', ["--decimal", "."]),
    ],
    ids=["decimal commas", "title", "three decimals"],
)
def test_ambiguous_files_name_the_cause_and_the_flag_mends_them(text, cause, flags, tmp_path, capsys):
    assert fit_text(text, tmp_path) is None and cause in capsys.readouterr().err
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


def test_a_reader_that_stops_early_loses_no_output_file(tmp_path, monkeypatch):
    def stopped(*_):
        raise BrokenPipeError

    monkeypatch.setattr("builtins.print", stopped)
    with contextlib.suppress(BrokenPipeError):
        fit_text(CLEAN, tmp_path)
    assert len(pd.read_csv(tmp_path / "out.csv")) == 12


def test_a_pipe_is_read_and_its_thousands_mark_is_an_option(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, CLEAN.replace(",", ";").encode())
    os.close(writing)
    flags = [*MODEL, "--thousands", "."]
    assert main(["fit", f"/dev/fd/{reading}", *flags, "--out", str(tmp_path / "large.csv")]) == 0
    os.close(reading)
    expected = pd.read_csv(io.StringIO(fit_text(CLEAN, tmp_path))).estimate
    np.testing.assert_allclose(pd.read_csv(tmp_path / "large.csv").estimate, 1000 * expected)
