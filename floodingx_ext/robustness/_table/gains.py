"""Each method against plain training, example by example.

Two models mostly fail on the same examples, so their separate intervals can overlap although one is
clearly ahead.
"""

from collections.abc import Sequence

from floodingx_ext.robustness._as_text import markdown_table
from floodingx_ext.robustness._attacks import ATTACKS
from floodingx_ext.robustness._metrics import RIGHT_AFTER, RIGHT_BEFORE, TITLES, paired_difference
from floodingx_ext.robustness._table.folder import METHOD_TITLES, AttackCell, Run

_NOTES = (
    "Percentage points over plain training, on the seeds and examples that both have.",
    "Brackets hold paired 95% intervals over the examples, which leave out the spread between "
    "seeds. With several seeds, the fraction tells in how many of them the method is ahead.",
)

Pair = tuple[AttackCell, AttackCell]  # of a method, and of plain training with the same seed


def gains_markdown(groups: Sequence[Sequence[Run]], attacks: Sequence[str]) -> str:
    """Each group holds the seeds of one method on one data set."""
    plain = {(r.data, r.seed): r for seeds in groups for r in seeds if r.method == "plain"}
    rows = []
    for seeds in groups:
        if seeds[0].method == "plain":
            continue
        rivals = [(r, plain[r.data, r.seed]) for r in seeds if (r.data, r.seed) in plain]
        by_attack = [_comparable(rivals, attack) for attack in attacks]
        if any(by_attack):
            clean = _gain(max(by_attack, key=_shared_examples), RIGHT_BEFORE)
            gains = [_gain(pairs, RIGHT_AFTER) for pairs in by_attack]
            rows.append([seeds[0].data_title, METHOD_TITLES[seeds[0].method], clean, *gains])
    if not rows:
        return "No method has met the same examples as plain training yet.\n"
    titles = [f"{ATTACKS[attack].title} {TITLES['aua']}" for attack in attacks]
    notes = [*_NOTES, *(text for seeds in groups for run in seeds for text in run.warnings)]
    return markdown_table(["Data", "Method", TITLES["clean"], *titles], rows, notes)


def _comparable(rivals: Sequence[tuple[Run, Run]], attack: str) -> list[Pair]:
    """Pieces of a table may have been run on other rows, or with another query budget."""

    def conditions(cell: AttackCell) -> object:
        return cell.description["settings"], cell.description["sha256"]["rows"]

    done = [
        (ours.attacks[attack], plain.attacks[attack])
        for ours, plain in rivals
        if attack in ours.attacks and attack in plain.attacks
    ]
    return [pair for pair in done if all(conditions(c) == conditions(done[0][0]) for c in pair)]


def _shared_examples(pairs: Sequence[Pair]) -> int:
    return min((len(cell.records) for pair in pairs for cell in pair), default=0)


def _gain(pairs: Sequence[Pair], right: Sequence[str]) -> str:
    if not pairs:
        return "n/a"
    examples = range(_shared_examples(pairs))
    by_seed = [
        [
            (ours.records[example]["outcome"] in right)
            - (plain.records[example]["outcome"] in right)
            for example in examples
        ]
        for ours, plain in pairs
    ]
    text = "{value:+.1f} ({low:.1f} to {high:.1f})".format(**paired_difference(by_seed))
    ahead = sum(sum(differences) > 0 for differences in by_seed)
    return text if len(pairs) == 1 else f"{text} {ahead}/{len(pairs)}"
