"""Compare the recipes of a sweep: in a table, on a page, and in the terminal."""

from typing import NamedTuple

import pandas as pd

from tensorbit.evaluate.results import Headline
from tensorbit.evaluate.verdict import CLOSE, DEGRADED
from tensorbit.report.comparison import MB, all_contenders, comparison_view
from tensorbit.report.rendering import render_template
from tensorbit.report.summary import ADVICE_LABEL, aligned, comparison_lines, summary_line

# Those of comparison.tsv, in their order.
COLUMNS = (
    *("sparsity", "bits", "keep_dense", "strategy", "size_ratio", "perplexity", "dense_perplexity", "kl_divergence"),
    *("top1_agreement", "tokens_per_second", "kept", "verdict", "passes", "pick", "folder"),
    *("recipe", "size_mb", "border", "decided_by"),
)


class SweepRow(NamedTuple):
    headline: Headline
    folder: str
    pick: str = ""  # why it is the one to take; one row at most has this


def with_pick(rows: list[SweepRow]) -> list[SweepRow]:
    """Mark the smallest model that will do. Among those of nearly one size, the lowest KL divergence wins."""
    candidates, reason = _candidates(rows)
    best = min(
        candidates, key=lambda row: (round(row.headline.size_ratio, 3), row.headline.kl_divergence), default=None
    )
    return [row._replace(pick=reason) if row is best else row for row in rows]


def _candidates(rows: list[SweepRow]) -> tuple[list[SweepRow], str]:
    """The user's gates decide what will do. Without any, the best verdict does, unless that is damaged."""
    if any(row.headline.gated for row in rows):
        return [row for row in rows if row.headline.passes], "smallest that passes"
    if close := [row for row in rows if row.headline.verdict == CLOSE]:
        return close, "smallest that is close"
    return [row for row in rows if row.headline.verdict == DEGRADED], "smallest that is degraded, since none is close"


def _conclusions(rows: list[SweepRow]) -> list[tuple[str, str]]:
    """Name the recipe to take. If none is good enough, add the goals that the best one forecasts. Each has a label."""
    gated = any(row.headline.gated for row in rows)
    picked = next((row for row in rows if row.pick), None)
    if picked is None:
        conclusions = [("pick", "none, since every recipe misses a gate" if gated else "none, since all are damaged")]
    else:
        conclusions = [("pick", f"{picked.headline.recipe} in {picked.folder}: the {picked.pick}")]
        if gated or picked.headline.verdict == CLOSE:
            return conclusions
    forecasting = [row.headline for row in rows if row.headline.forecasts]
    if not forecasting:
        return conclusions
    best = min(forecasting, key=lambda headline: headline.kl_divergence)
    measured = {row.headline.recipe for row in rows}
    return conclusions + [(ADVICE_LABEL, str(one)) for one in best.forecasts if one.goal not in measured]


def sweep_table(rows: list[SweepRow]) -> pd.DataFrame:
    records = [
        {**row.headline.as_json(), "pick": row.pick, "folder": row.folder, "size_mb": row.headline.file_bytes / MB}
        for row in rows
    ]
    return pd.DataFrame(records, columns=COLUMNS).dropna(axis="columns", how="all")


def sweep_summary(rows: list[SweepRow]) -> str:
    table = pd.DataFrame([_summary_row(row.headline) for row in rows]).dropna(axis="columns", how="all").fillna("")
    lines = aligned([list(table.columns), *table.to_numpy()])
    contenders = all_contenders([row.headline for row in rows])
    if len(contenders) > len(rows):
        lines += ["", *comparison_lines(contenders)]
    return "\n".join(lines + [summary_line(label, text) for label, text in _conclusions(rows)])


def _summary_row(headline: Headline) -> dict[str, str | None]:
    verdict = headline.verdict
    if headline.border:
        verdict = f"{verdict}, on the border of {headline.border}"
    row = {
        "recipe": headline.recipe,
        "MB": f"{headline.file_bytes / MB:.1f}",
        "of source": f"{headline.size_ratio:.3f}",
        "tokens/s": None if headline.tokens_per_second is None else f"{headline.tokens_per_second:.0f}",
        "KL": f"{headline.kl_divergence:.3f}",
        "kept": None if headline.kept is None else f"{headline.kept:.0%}",
        "verdict": verdict,
        "decided by": headline.decided_by,
    }
    if headline.gated:
        row["passes"] = "yes" if headline.passes else "no"
    return row


def render_sweep(rows: list[SweepRow]) -> str:
    comparison = comparison_view(all_contenders([row.headline for row in rows]))
    return render_template(
        "sweep.html", title="A sweep", rows=rows, comparison=comparison, conclusions=_conclusions(rows)
    )
