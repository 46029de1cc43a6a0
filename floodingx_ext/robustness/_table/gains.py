"""Each method against plain training, as a table."""

from collections.abc import Sequence

from floodingx_ext.robustness._attacks.kinds import ATTACKS
from floodingx_ext.robustness._grid import PLAIN, Run
from floodingx_ext.robustness._judging.attacked import CLEAN
from floodingx_ext.robustness._judging.judge import Pair, differences, objections, outcome_of
from floodingx_ext.robustness._judging.metrics import TITLES, formatted, paired_difference
from floodingx_ext.robustness._pages import markdown_table
from floodingx_ext.robustness._table.pools import pool_title, pools

_NOTES = (
    "Percentage points over plain training, on the seeds and examples that both have.",
    "Brackets hold paired 95% intervals, which cover the spread between seeds. An asterisk marks a "
    "difference that meets the standard of compare. With several seeds, the fraction tells in how "
    "many of them the method is ahead.",
    "A seed that is named below is left out of its row. Where that would leave no seed, the row "
    "is marked as void: its figures say nothing about the method.",
)


def gains_markdown(by_method: Sequence[Sequence[Run]], attacks: Sequence[str]) -> str:
    """Each item of ``by_method`` holds the seeds of one method on one data set."""
    plain = {(r.data, r.seed): r.model for rs in by_method for r in rs if r.recipe == PLAIN}
    rows, notes = [], list(_NOTES)
    for seeds in (seeds for seeds in by_method if seeds[0].recipe != PLAIN):
        for pool in pools(seeds):
            pairs = [(r.model, plain[r.data, r.seed]) for r in pool if (r.data, r.seed) in plain]
            pairs = [pair for pair in pairs if all(model.attacks for model in pair)]
            sound = [pair for pair in pairs if not objections(*pair)]
            by_attack = {attack: _comparable(sound or pairs, attack) for attack in attacks}
            if fullest := max(by_attack.values(), key=len, default=None):
                title = pool_title(pool, False) if pool != seeds else pool[0].recipe.title
                stages = {CLEAN: fullest, **by_attack}
                gains = [_gain(own, stage, not sound) for stage, own in stages.items()]
                rows.append([pool[0].data_title, title + ("" if sound else ", void"), *gains])
                notes += (text for pair in pairs for text in objections(*pair))
    if not rows:
        return "No method has met the same examples as plain training yet.\n"
    titles = [f"{ATTACKS[attack].title} {TITLES['aua']}" for attack in attacks]
    return markdown_table(["Data", "Method", TITLES["clean"], *titles], rows, dict.fromkeys(notes))


def _comparable(pairs: Sequence[Pair], attack: str) -> list[Pair]:
    done = [pair for pair in pairs if all(attack in model.attacks for model in pair)]
    return [
        pair
        for pair in done
        if all(m.attacks[attack].has_conditions_of(done[0][0].attacks[attack]) for m in pair)
    ]


def _gain(pairs: Sequence[Pair], stage: str, is_void: bool) -> str:
    if not pairs:
        return "n/a"
    by_seed = differences(pairs, stage)
    text = formatted(paired_difference(by_seed), is_gain=True)
    if outcome_of(by_seed, is_void) in ("harder", "easier"):
        text += "*"
    ahead = sum(sum(own) > 0 for own in by_seed)
    return text if len(pairs) == 1 else f"{text} {ahead}/{len(pairs)}"
