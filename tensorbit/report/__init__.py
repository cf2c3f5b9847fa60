"""Present a run's results: as an HTML page, as tables, and as a summary for the terminal.

Start at `findings.Findings`, which `page.py`, `tables.py` and `summary.py` each lay out. `sweep.py` compares recipes.
"""
