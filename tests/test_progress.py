from types import SimpleNamespace

from tensorbit import progress


def clock(monkeypatch):
    now = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def test_there_is_no_estimate_until_it_can_be_trusted(monkeypatch, capsys):
    """A task of 7 minutes, whose first step compiles and whose next ones are slow too."""
    now = clock(monkeypatch)
    task = progress.Progress("work", 400, unit="things")
    for seconds in [20, 5, 5, *[1] * 50]:
        now.seconds += seconds
        task.advance()
    assert capsys.readouterr().err == "work: 0%, 0 things/s\nwork: 10%, 1 things/s, 7 min left\n"


def test_progress_names_its_step_and_is_silent_near_the_end(monkeypatch, capsys):
    now = clock(monkeypatch)
    with progress.as_step("4"):
        task = progress.Progress("work", 10)
        for seconds, count in [(12, 1), (48, 4), (50, 4)]:
            now.seconds += seconds
            task.advance(count)
    assert capsys.readouterr().err == "  step 4: 50%, 60 s left (work)\n"
