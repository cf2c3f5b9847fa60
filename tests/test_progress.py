from types import SimpleNamespace

from tensorbit import progress


def test_a_slow_first_step_stays_out_of_the_time_left(monkeypatch, capsys):
    clock = iter([0, 20, 20, *range(21, 99)])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    task = progress.Progress("work", 606, unit="things")
    for _ in range(6):
        task.advance()
    assert capsys.readouterr().err == "work: 1%, 1 things/s, 10 min left\n"
