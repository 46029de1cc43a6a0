"""Each method against plain training, example by example.

Two models mostly fail on the same examples, so their separate intervals can overlap although one is
clearly ahead.
"""

from collections.abc import Sequence

from floodingx_ext.robustness._as_text import markdown_table
from floodingx_ext.robustness._attacks import ATTACKS
from floodingx_ext.robustness._metrics import RIGHT_AFTER, RIGHT_BEFORE, TITLES, paired_difference
from floodingx_ext.robustness._table.flaws import unequal_settings
from floodingx_ext.robustness._table.folder import (
    METHOD_TITLES,
    AttackCell,
    Run,
    has_same_conditions,
)
from floodingx_ext.robustness._table.pools import pool_title, pools

_NOTES = (
    "Percentage points over plain training, on the seeds and examples that both have.",
    "Brackets hold paired 95% intervals over the examples, which leave out the spread between "
    "seeds. With several seeds, the fraction tells in how many of them the method is ahead.",
    "A seed that is named below is left out of its row. Where that would leave no seed, the row "
    "is marked as void: its figures say nothing about the method.",
)

Pair = tuple[AttackCell, AttackCell]  # of a method, and of plain training with the same seed


def gains_markdown(groups: Sequence[Sequence[Run]], attacks: Sequence[str]) -> str:
    """Each group holds the seeds of one method on one data set."""
    plain = {(r.data, r.seed): r for seeds in groups for r in seeds if r.method == "plain"}
    rows, notes = [], list(_NOTES)
    for seeds in (seeds for seeds in groups if seeds[0].method != "plain"):
        for pool in pools(seeds):
            rivals = [(r, plain[r.data, r.seed]) for r in pool if (r.data, r.seed) in plain]
            rivals = [(ours, theirs) for ours, theirs in rivals if ours.attacks and theirs.attacks]
            objections = [_objections(*pair) for pair in rivals]
            sound = [pair for pair, found in zip(rivals, objections, strict=True) if not found]
            by_attack = [_comparable(sound or rivals, attack) for attack in attacks]
            if any(by_attack):
                title = pool_title(pool, False) if pool != seeds else METHOD_TITLES[pool[0].method]
                clean = _gain(max(by_attack, key=_shared_examples), RIGHT_BEFORE)
                gains = [_gain(pairs, RIGHT_AFTER) for pairs in by_attack]
                rows.append(
                    [pool[0].data_title, title + ("" if sound else ", void"), clean, *gains]
                )
                notes += (text for found in objections for text in found)
    if not rows:
        return "No method has met the same examples as plain training yet.\n"
    titles = [f"{ATTACKS[attack].title} {TITLES['aua']}" for attack in attacks]
    return markdown_table(["Data", "Method", TITLES["clean"], *titles], rows, dict.fromkeys(notes))


def _objections(ours: Run, plain: Run) -> list[str]:
    assert ours.description is not None
    assert plain.description is not None
    unequal = unequal_settings(ours.description, plain.description)
    return [*plain.warnings, *ours.warnings, *(f"{ours.title}: {text}" for text in unequal)]


def _comparable(rivals: Sequence[tuple[Run, Run]], attack: str) -> list[Pair]:
    done = [
        (ours.attacks[attack], plain.attacks[attack])
        for ours, plain in rivals
        if attack in ours.attacks and attack in plain.attacks
    ]
    return [pair for pair in done if all(has_same_conditions(cell, done[0][0]) for cell in pair)]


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
