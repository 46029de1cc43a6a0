"""Clean%, Aua%, Suc% and #Query as TextAttack defines them, with 95% intervals."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

TITLES = {"clean": "Clean%", "aua": "Aua%", "suc": "Suc%", "queries": "#Query"}
MEANINGS = {
    "clean": "accuracy before the attack",
    "aua": "accuracy under attack",
    "suc": "right answers that the attack turned",
    "queries": "texts scored per attacked example",
}
OUTCOMES = ("succeeded", "failed", "exhausted", "skipped")
RIGHT_AFTER = ("failed", "exhausted")  # as in TextAttack, an exhausted budget counts as surviving
RIGHT_BEFORE = ("succeeded", *RIGHT_AFTER)
_Z_95 = statistics.NormalDist().inv_cdf(0.975)
_Z_80_POWER = statistics.NormalDist().inv_cdf(0.8)

Estimate = dict[str, float | None]  # value, low, high


def summarise(records: Sequence[Mapping[str, Any]], models: int = 1) -> dict[str, Any]:
    """Pool ``models`` that met the same examples. Intervals count each example once."""
    counts = Counter(record["outcome"] for record in records)
    survived = sum(counts[outcome] for outcome in RIGHT_AFTER)
    attacked = sum(counts[outcome] for outcome in RIGHT_BEFORE)
    queries = defaultdict(list)
    for record in records:
        if record["outcome"] != "skipped":
            queries[record["row"]].append(record["queries"])
    return {
        "examples": len(records) // models,
        **{outcome: counts[outcome] for outcome in OUTCOMES},
        "clean": percentage(attacked, len(records), models),
        "aua": percentage(survived, len(records), models),
        "suc": percentage(counts["succeeded"], attacked, models),
        "queries": _mean(list(queries.values())),
    }


def percentage(count: int, total: int, models: int) -> Estimate:
    """Wilson's interval, which stays sound at 0% and 100%."""
    if not total:
        return {"value": 0.0, "low": 0.0, "high": 100.0}
    share, pull = count / total, _Z_95**2 * models / total
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    low, high = max(centre - reach, 0), min(centre + reach, 1)
    return {"value": 100 * share, "low": 100 * float(low), "high": 100 * float(high)}


def _mean(by_example: list[list[int]]) -> Estimate:
    """Student's interval, over the examples' own means."""
    from scipy import stats

    if not by_example:
        return {"value": None, "low": None, "high": None}
    mean = statistics.fmean(count for counts in by_example for count in counts)
    if len(by_example) == 1:
        return {"value": mean, "low": None, "high": None}
    error = statistics.stdev(map(statistics.fmean, by_example)) / math.sqrt(len(by_example))
    reach = float(stats.t.ppf(0.975, len(by_example) - 1)) * error
    return {"value": mean, "low": max(mean - reach, 1), "high": mean + reach}


def paired_difference(by_seed: Sequence[Sequence[float]]) -> dict[str, float]:
    """Return the mean in points of each seed's -1, 0 or 1 for each example.

    Over the examples, the interval is Bonett and Price's: one made-up win and one loss keep it
    sound where the two models hardly ever differ. With several seeds, it is widened by Student's
    interval for the part of their spread that the examples' noise does not explain. Few seeds may
    agree by chance, so it is never narrower than Student's interval on the seeds' means alone.
    """
    padded = numpy.append(numpy.mean(by_seed, axis=0), [-1, 1])
    centre = float(padded.mean())
    excess, whole = reaches_of_seeds(by_seed)
    reach = max(math.hypot(_Z_95 * padded.std() / math.sqrt(len(padded)), excess), whole)
    value = 100 * sum(map(sum, by_seed)) / sum(map(len, by_seed))
    low, high = max(centre - reach, -1), min(centre + reach, 1)
    return {"value": value, "low": 100 * low, "high": 100 * high}


def reaches_of_seeds(by_seed: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Return the reach of the seeds' spread beyond the examples' noise, and of all of it."""
    from scipy import stats

    table = numpy.array(by_seed, dtype=float)
    seeds, examples = table.shape
    if seeds < 2:
        return 0.0, 0.0
    means = table.mean(1)
    residuals = table - means[:, None] - table.mean(0) + means.mean()
    noise = (residuals**2).sum() / ((seeds - 1) * max(examples - 1, 1)) / examples
    scale, variance = float(stats.t.ppf(0.975, seeds - 1)) / math.sqrt(seeds), means.var(ddof=1)
    return scale * math.sqrt(max(variance - noise, 0)), scale * math.sqrt(variance)


def examples_to_settle(by_seed: Sequence[Sequence[int]], least_gain: float) -> int:
    """Return how many examples in all would show the observed difference four times in five."""
    by_example = list(map(statistics.fmean, zip(*by_seed, strict=True)))
    gain = max(abs(statistics.fmean(by_example)), least_gain)
    spread = statistics.pstdev([*by_example, -1, 1])
    return math.ceil(((_Z_95 + _Z_80_POWER) * spread / gain) ** 2)


def chance_of_losing(by_seed: Sequence[Sequence[int]]) -> float:
    """Return how often equal models would lose so many of the examples on which they differ.

    This sign test is exact, as it must be far out in the tail, on the few rows of one class.
    """
    from scipy.special import bdtr

    totals = list(map(sum, zip(*by_seed, strict=True)))
    wins, losses = sum(total > 0 for total in totals), sum(total < 0 for total in totals)
    return float(bdtr(wins, wins + losses, 0.5))


def calibration_error(confidence: Sequence[float], right: Sequence[bool]) -> float:
    """Return the expected calibration error, over ten equal bins of confidence."""
    gaps: dict[int, float] = defaultdict(float)
    for share, is_right in zip(confidence, right, strict=True):
        gaps[min(int(10 * share), 9)] += share - is_right
    return sum(map(abs, gaps.values())) / len(right)


def formatted(estimate: Mapping[str, float | None], is_gain: bool = False) -> str:
    value, low, high = (estimate[key] for key in ("value", "low", "high"))
    style = "+.1f" if is_gain else ".1f"

    def bound(points: float) -> str:
        # A verdict rests on the side of zero that a bound lies on, which "-0.0" leaves in doubt.
        return format(points, "+.1g" if is_gain and 0 < abs(points) < 0.05 else style)

    interval = "" if low is None or high is None else f" ({bound(low)} to {bound(high)})"
    return "n/a" if value is None else f"{value:{style}}{interval}"
