from jlrs._cli import main


def test_fit_prints_the_summary_and_named_pairs(capsys):
    assert main(["fit", "lesmis", "--rank", "2"]) == 0
    out = capsys.readouterr().out
    assert "converged" in out and "intercept" in out and "Gavroche" in out and "inf" not in out


def test_bad_input_is_one_line(capsys):
    assert main(["fit", "karate", "--rank", "99"]) == 2
    assert capsys.readouterr().err.startswith("jlrs: rank is 99")
