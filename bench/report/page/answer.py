"""Which implementation to use, in words."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from bench.core.point import as_typed
from bench.report import display
from bench.report.glossary import flag_meaning
from bench.report.page.curves import Curve, swept_keys
from bench.report.page.looks import Look, Looks
from bench.report.rows import Contest, Row, is_ranked
from bench.report.runs import family_of
from bench.report.text import counted, figure, memory_text, time_text

PEAK = "peak_memory_gib"
LEVEL_MEMORY = 0.005  # a smaller lead is none
WINNERS_NAMED = 4
CHANGES_NAMED = 3
STRETCHES_NAMED = 6
RIVALS_NAMED = 8
FAILURE_WORDS = {
    "wrong": "failed the check", "error": "raised an error", "crashed": "crashed",
    "timeout": "timed out", "oom": "ran out of memory",
}  # fmt: skip
# These flags are about the device, and the others about one row.
DEVICE_WORDS = {
    "throttled": "was throttled by a power or heat limit",
    "other_processes": "was also in use by other processes",
}

Sentence = list[str | Look]


@dataclass(frozen=True)
class _Win:
    contest: Contest
    first: Row
    second: Row | None


def answer(
    contests: Sequence[Contest], curves: Sequence[Curve], looks: Looks
) -> Iterator[tuple[str, list[Sentence]]]:
    """Under each label, what there is to say of one workload on one device."""
    timed = [contest for contest in contests if not contest.setting["find_max"]]
    searched = [contest for contest in contests if contest.setting["find_max"]]
    parts = {
        "Fastest": _of_winners(timed, _ranked, _fastest, looks),
        "Leanest": _of_winners(timed, _by_memory, _leanest, looks),
        "Largest": _of_winners(searched, _ranked, _largest, looks),
        "Where it changes": _changes(curves, looks),
        "Failed": _failures(contests, looks),
        "Did not run": _absences(contests),
        "Keep in mind": _cautions(contests, looks),
    }
    if not any(map(_ranked, contests)):
        yield "No winner", [["No row was both checked and timed fairly, so none is ranked."]]
    for label, sentences in parts.items():
        if said := list(sentences):
            yield label, said


def _ranked(contest: Contest) -> list[Row]:
    return [row for row in contest.rows if is_ranked(row)]


def _by_memory(contest: Contest) -> list[Row]:
    return sorted((row for row in _ranked(contest) if row[PEAK]), key=lambda row: row[PEAK])


def _of_winners(
    contests: Sequence[Contest],
    order: Callable[[Contest], list[Row]],
    describe: Callable[[Sequence[_Win], str, Looks], Sentence],
    looks: Looks,
) -> Iterator[Sentence]:
    wins: dict[Look, list[_Win]] = {}
    for contest in contests:
        if rows := order(contest):
            win = _Win(contest, rows[0], rows[1] if rows[1:] else None)
            wins.setdefault(looks.of(rows[0]), []).append(win)
    ranking = sorted(wins.items(), key=lambda pair: -len(pair[1]))
    for look, won in ranking[:WINNERS_NAMED]:
        where = _at_points(len(won), len(contests))
        if len(won) == 1 < len(contests):
            where = f" at {display.values_of(won[0].contest, swept_keys(contests))}"
        yield [look, *describe(won, where, looks), "."]
    if others := ranking[WINNERS_NAMED:]:
        yield [f"Others win at {counted(sum(len(won) for _, won in others), 'point')}."]


def _fastest(wins: Sequence[_Win], where: str, looks: Looks) -> Sentence:
    times = _span([win.first["median_ms"] for win in wins], time_text)
    said: Sentence = [f" is the fastest{where}, in {times}"]
    contested = [(win.first, win.second) for win in wins if win.second]
    if not contested:
        return [*said, ", with no rival ranked"]
    leads = [second["median_ms"] / first["median_ms"] for first, second in contested]
    said += [f": {_span(leads, _times)} as fast as ", *_runner_up(contested, looks)]
    baseline = wins[0].contest.baseline
    is_named = all(baseline in (a["implementation"], b["implementation"]) for a, b in contested)
    speedups = [win.first["speedup"] for win in wins if win.first.get("speedup")]
    if speedups and not is_named:
        said.append(f", and {_span(speedups, _times)} as fast as the baseline, {baseline}")
    if close := sum(display.overlaps(*pair) for pair in contested):
        place = f"At {close:,} of those the" if wins[1:] else "The"
        said.append(f". {place} lead is too close to call")
    return said


def _leanest(wins: Sequence[_Win], where: str, looks: Looks) -> Sentence:
    said: Sentence = [f" is the leanest{where}"]
    if not wins[1:]:
        said.append(f", with a peak of {memory_text(wins[0].first[PEAK])}")
    contested = [(win.first, win.second) for win in wins if win.second]
    if not contested:
        return [*said, ", with no rival ranked"]
    savings = [1 - first[PEAK] / second[PEAK] for first, second in contested]
    if max(savings) < LEVEL_MEMORY:
        return [*said, ", but level with ", *_runner_up(contested, looks)]
    lead = _span(savings, "{:.0%}".format)
    if min(savings) < LEVEL_MEMORY:
        lead = f"up to {max(savings):.0%}"
    return [*said, f": {lead} less peak memory than ", *_runner_up(contested, looks)]


def _largest(wins: Sequence[_Win], where: str, looks: Looks) -> Sentence:
    axes = " or ".join(dict.fromkeys(win.first["find_max"] for win in wins))
    sizes = _span([_size(win.first) for win in wins], "{:,}".format)
    said: Sentence = [f" runs the largest {axes}{where}: {sizes}"]
    if contested := [(win.first, win.second) for win in wins if win.second]:
        leads = [_size(first) / max(1, _size(second)) for first, second in contested]
        lead = ", level with " if max(leads) == 1 else f", {_span(leads, _times)} that of "
        said += [lead, *_runner_up(contested, looks)]
    return said


def _runner_up(contested: Sequence[tuple[Row, Row]], looks: Looks) -> Sentence:
    seconds = {looks.of(second) for _, second in contested}
    return [seconds.pop()] if len(seconds) == 1 else ["the next"]


def _changes(curves: Sequence[Curve], looks: Looks) -> Iterator[Sentence]:
    changes = [said for curve in curves if (said := _change(curve, looks))]
    yield from changes[:CHANGES_NAMED]
    if more := len(changes[CHANGES_NAMED:]):
        yield [f"It also changes along {counted(more, 'more sweep')}."]
    decided = [curve for curve in curves if sum(map(bool, map(_ranked, curve.contests))) > 1]
    if decided and not changes:
        axes = " or ".join(dict.fromkeys(curve.keys[0] for curve in decided))
        yield [f"The winner does not change along {axes}."]


def _change(curve: Curve, looks: Looks) -> Sentence | None:
    points = zip(map(_ranked, curve.contests), map(as_typed, curve.values), strict=True)
    winners = [(looks.of(rows[0]), value, rows) for rows, value in points if rows]
    if not curve.is_numeric:
        winners.sort(key=lambda winner: winner[0].name)
    stretches = [list(group) for _, group in itertools.groupby(winners, lambda winner: winner[0])]
    if len(stretches) < 2:
        return None
    held = display.values_of(curve.contests[0], curve.held)
    said: Sentence = [f"Along {curve.keys[0]}{f' with {held}' * bool(held)}, "]
    for number, stretch in enumerate(stretches[:STRETCHES_NAMED]):
        values = [value for _, value, _ in stretch]
        is_range = curve.is_numeric and values[1:]
        place = f"from {values[0]} to {values[-1]}" if is_range else f"at {', '.join(values)}"
        is_close = all(rows[1:] and display.overlaps(rows[0], rows[1]) for _, _, rows in stretch)
        said += ["; " * (number > 0), stretch[0][0], " wins" * (number == 0), f" {place}"]
        said.append(" (too close to call)" * is_close)
    return [*said, "; and so on." if stretches[STRETCHES_NAMED:] else "."]


def _failures(contests: Sequence[Contest], looks: Looks) -> Iterator[Sentence]:
    for status, words in FAILURE_WORDS.items():
        failed = Counter(
            looks.of(row) for c in contests for row in c.rows if row["status"] == status
        )
        said: Sentence = []
        for look, count in failed.most_common(WINNERS_NAMED):
            where = f" at {counted(count, 'point')}" * (len(contests) > 1)
            said += (
                [", as did " if len(said) == 2 else ", ", look, where]
                if said
                else [look, f" {words}{where}"]
            )
        if said:
            more = len(failed) - WINNERS_NAMED
            yield [*said, f", and {more} more." if more > 0 else "."]


def _absences(contests: Sequence[Contest]) -> Iterator[Sentence]:
    def unavailable(contest: Contest) -> list[str]:
        return [row["implementation"] for row in contest.rows if row["status"] == "unavailable"]

    causes = {
        "Unavailable here": list(map(unavailable, contests)),
        "Not asked for": [contest.left_out for contest in contests],
    }
    for cause, by_point in causes.items():
        counts = Counter(name for names in by_point for name in dict.fromkeys(names))
        named = [
            name + f" (at {count:,} of {len(contests):,} points)" * (count < len(contests))
            for name, count in counts.most_common(RIVALS_NAMED)
        ]
        if named:
            more = len(counts) - len(named)
            yield [f"{cause}: {', '.join(named)}{f' and {more:,} more' * bool(more)}."]


def _cautions(contests: Sequence[Contest], looks: Looks) -> Iterator[Sentence]:
    caveats: dict[tuple[str, str], Look] = {}
    flagged: dict[str, dict[Contest, list[Look]]] = {}
    builds: dict[Look, set[str]] = {}
    for contest in contests:
        for row, (*_, run) in zip(contest.rows, contest.pools, strict=True):
            if row["status"] == "ok":
                builds.setdefault(look := looks.of(row), set()).add(run.entry_key)
                if run.caveat:
                    caveats.setdefault((family_of(run.name), run.caveat), look)
                for flag in display.flags_of(row):
                    flagged.setdefault(flag, {}).setdefault(contest, []).append(look)
    for (_, caveat), look in caveats.items():
        yield [look, f": {caveat}."]
    for flag, points in flagged.items():
        where = _at_points(len(points), len(contests))
        if flag in DEVICE_WORDS:
            yield [f"The {contests[0].device_kind} {DEVICE_WORDS[flag]}{where}."]
        else:
            names = _names(look for found in points.values() for look in found)
            yield [f"The flag {flag} is on {names}{where}: {flag_meaning(flag)}."]
    if changed := [look for look, keys in builds.items() if len(keys) > 1]:
        yield [f"The code or the libraries of {_names(changed)} differ between the points."]


def _names(looks: Iterable[Look]) -> str:
    names = list(dict.fromkeys(look.name for look in looks))
    more = len(names[WINNERS_NAMED:])
    return ", ".join(names[:WINNERS_NAMED]) + f" and {more:,} more" * bool(more)


def _at_points(count: int, total: int) -> str:
    if count < total:
        return f" at {count:,} of {total:,} points"
    return {1: "", 2: " at both points"}.get(count, f" at all {count:,} points")


def _size(row: Row) -> int:
    return int(row[row["find_max"]])


def _times(ratio: float) -> str:
    return f"{figure(ratio, 3)}\N{MULTIPLICATION SIGN}"


def _span(values: Sequence[float], spell: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys([spell(min(values)), spell(max(values))]))
