import math

import pytest

pytest.importorskip("rich")
pytest.importorskip("matplotlib")

from bench import policies


@pytest.fixture
def short_text(monkeypatch):
    training, validation = policies.load_text()
    monkeypatch.setattr(policies, "load_text", lambda: (training, validation[:4]))
    return training, validation[:4]


def test_every_policy_is_trained_and_plotted(short_text, tmp_path, capsys):
    assert policies.main(["--steps", "2", "--device", "cpu", "--plot", str(tmp_path / "policies.png")]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "%" in line]
    assert [row[1].strip() for row in rows] == ["none", *policies.POLICIES]
    assert all(0 < float(row[2]) < 6 for row in rows)
    assert (tmp_path / "policies.png").read_bytes().startswith(b"\x89PNG")


def test_the_model_learns(short_text):
    checks = policies.train("Mixtral", short_text, 30, 0, lambda: None)
    assert [check.step for check in checks] == list(range(3, 31, 3))
    assert checks[-1].loss < 0.6 * math.log(256)


def test_bad_options(capsys):
    with pytest.raises(SystemExit):
        policies.main(["--steps", "0"])
    assert "--steps and --seeds must be positive" in capsys.readouterr().err
