"""What keeps a report from passing a test."""

from collections.abc import Iterator

from bench.core.errors import require_choice
from bench.report import display
from bench.report.rows import Report, is_ranked


def incorrect_rows(report: Report) -> Iterator[str]:
    for contest in report.contests:
        point = display.title(contest, report.setting_columns)
        for row in contest.rows:
            if row["status"] != "ok":
                yield f"{row['implementation']} is {row['status']} at {point}: {row['reason']}"


def points_not_faster(report: Report, name: str, rival: str, factor: float) -> Iterator[str]:
    """The far ends of both intervals are compared, so a lead within the noise does not count."""
    for key, value in (("name", name), ("than", rival)):
        require_choice(key, value, {row["implementation"] for row in report.rows})
    for contest in report.contests:
        point = display.title(contest, report.setting_columns)
        # Of stored rows with one name, the newest stands.
        pairs = sorted(
            zip(contest.rows, contest.pools, strict=True), key=lambda p: p[1][-1].origin.started
        )
        rows = {row["implementation"]: row for row, _ in pairs}
        if name not in rows and rival not in rows:
            continue
        if unranked := [n for n in (name, rival) if n not in rows or not is_ranked(rows[n])]:
            yield f"{unranked[0]} has no time to compare at {point}"
            continue
        own, other = rows[name], rows[rival]
        least = (other.get("ci_low_ms") or other["median_ms"]) / (
            own.get("ci_high_ms") or own["median_ms"]
        )
        if least <= factor:
            yield (
                f"{name} is {other['median_ms'] / own['median_ms']:.2f} times as fast as {rival} "
                f"at {point}, and surely only {least:.2f} times; more than {factor:g} was asked"
            )
