"""How often ``compare`` calls one of two equal methods harder or easier, by simulation."""

import argparse
import itertools
import json
from pathlib import Path

import numpy

from floodingx_ext.robustness._judge import outcome_of

_ACCURACY = 0.45
_SHARE_REDRAWN = 0.25  # so that two models differ on about one example in nine


def false_verdicts(
    seeds: int, examples: int, spread: float, trials: int, gain: float = 0.0
) -> float:
    """Each model has an accuracy of its own, ``spread`` around its method's, on shared examples."""
    generator, verdicts = numpy.random.default_rng(0), 0
    for _ in range(trials):
        shape = (2, seeds, examples)
        is_own = generator.random(shape) < _SHARE_REDRAWN
        difficulty = numpy.where(is_own, generator.random(shape), generator.random(examples))
        accuracy = _ACCURACY + spread * generator.standard_normal((2, seeds, 1))
        accuracy[0] += gain
        ours, theirs = (difficulty < accuracy).astype(int)
        verdicts += outcome_of((ours - theirs).tolist(), is_void=False) != "not shown"
    return verdicts / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    out, rows = parser.parse_args().out, []
    for seeds, examples, spread in itertools.product((2, 3, 5), (200, 872), (0, 0.01, 0.02, 0.03)):
        case = {"seeds": seeds, "examples": examples, "spread": spread}
        shares = {
            name: false_verdicts(seeds, examples, spread, 2000, gain)
            for name, gain in (("equal", 0), ("ten_points_apart", 0.1))
        }
        print(case | shares)
        rows.append(case | shares)
    out.mkdir(parents=True, exist_ok=True)
    (out / "verdicts.json").write_text(json.dumps(rows) + "\n")


if __name__ == "__main__":
    main()
