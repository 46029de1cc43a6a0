"""How often ``compare`` calls one of two equal methods harder or easier, or fails its gate."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import numpy

from floodingx_ext.robustness._attacks.targets import class_quota
from floodingx_ext.robustness._judging.comparison import loses_beyond_doubt
from floodingx_ext.robustness._judging.judge import easier_classes, outcome_of
from floodingx_ext.robustness._judging.metrics import paired_difference

_ACCURACY, _GATED_ACCURACY = 0.45, 0.7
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


def failed_gates(
    classes: int, seeds: int, redrawn: float, trials: int, loss: float = 0.0, examples: int = 200
) -> float:
    """Return how often ``--fail-if-easier`` fails a model with this ``loss`` in its rarest class.

    The classes' shares fall as 1 / rank³ for two, which makes one a ninth of the file, and else as
    1 / rank. The worst case is drawn apart from exact accuracy, which gives it the most chances.
    """
    generator, failures = numpy.random.default_rng(0), 0
    shares = numpy.arange(1.0, classes + 1) ** (-3 if classes == 2 else -1)

    def differences(losses: Any) -> Any:
        shape = (2, seeds, len(losses))
        is_own = generator.random(shape) < redrawn
        difficulty = numpy.where(is_own, generator.random(shape), generator.random(len(losses)))
        return (difficulty[0] < _GATED_ACCURACY - losses).astype(int) - (
            difficulty[1] < _GATED_ACCURACY
        )

    for _ in range(trials):
        sample = generator.choice(classes, examples, p=shares / shares.sum())
        lacking = class_quota(examples, classes) - numpy.bincount(sample, minlength=classes)
        labels = numpy.append(sample, numpy.repeat(range(classes), lacking.clip(0)))
        exact = differences(loss * (labels == classes - 1))
        by_class = {str(own): exact[:, labels == own].tolist() for own in range(classes)}
        failures += bool(
            outcome_of(exact[:, :examples].tolist(), is_void=False) == "easier"
            or loses_beyond_doubt(paired_difference(differences(numpy.zeros(examples)).tolist()))
            or easier_classes(by_class)
        )
    return failures / trials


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
    gates = []
    for classes, seeds, redrawn in itertools.product((2, 77), (1, 3), (_SHARE_REDRAWN, 1)):
        case = {"classes": classes, "seeds": seeds, "redrawn": redrawn}
        shares = {"equal": failed_gates(classes, seeds, redrawn, 5000)}
        for points in (40, 60):
            found = failed_gates(classes, seeds, redrawn, 500, points / 100)
            shares[f"one_class_{points}_points_behind"] = found
        print(case | shares)
        gates.append(case | shares)
    out.mkdir(parents=True, exist_ok=True)
    (out / "verdicts.json").write_text(json.dumps({"verdicts": rows, "gates": gates}) + "\n")


if __name__ == "__main__":
    main()
