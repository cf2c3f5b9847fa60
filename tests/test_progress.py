from types import SimpleNamespace

from tensorbit import progress


def test_a_slow_first_step_stays_out_of_the_time_left(monkeypatch, capsys):
    clock = iter([0, 20, 20, *range(21, 99)])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    task = progress.Progress("work", 606, unit="things")
    for _ in range(6):
        task.advance()
    assert capsys.readouterr().err == "work: 1%, 1 things/s, 10 min left\n"


def test_progress_names_its_step_and_is_silent_near_the_end(monkeypatch, capsys):
    clock = iter([0, 60, 110])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with progress.as_step("4"):
        task = progress.Progress("work", 10)
        task.advance(5)
        task.advance(4)
    assert capsys.readouterr().err == "  step 4: 50%, 60 s left (work)\n"
