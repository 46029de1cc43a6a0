import pytest

from floodingx_ext._edits import find_wordnet

# A sense is its words, then any pointers, which name the other sense by its first word.
# A word's senses count as commonest first.
SENSES = {
    "noun": [
        "film movie Cinema motion_picture",
        "film coating",
        "story tale telling",
        "child kid",
        "error mistake",
        "iron fe Fe",
        "will volition",
        "effect consequence",
        "special_effect",
        "fine penalty",
        "obscenity",
        "nonsense bull rubbish crap",
        "bull | ;u obscenity",
    ],
    "verb": ["film shoot", "buy purchase", "begin start", "stop halt", "try attempt"],
    "adj": ["fine okay(p)", "big large", "honest truthful", "odd strange howling(a)"],
    "adv": ["quickly rapidly large", "never nevermore"],
}
IRREGULAR = {
    "noun": "children child",
    "verb": "bought buy\nbegan begin\nbegun begin\nbeginning begin\nshot shoot\nstopped stop",
    "adj": "bigger big\nbiggest big",
    "adv": "",
}


def write_wordnet(folder):
    folder.mkdir(parents=True)
    for part, senses in SENSES.items():
        data, keys = ["  1 A licence stands here."], {}
        firsts = [sense.split()[0] for sense in senses]
        for number, sense in enumerate(senses):
            lemmas, _, links = (some.split() for some in sense.partition("|"))
            pairs = zip(links[::2], links[1::2], strict=True)
            pointers = [f"{symbol} {firsts.index(to):08} {part[0]} 0000" for symbol, to in pairs]
            fields = [f"{len(lemmas):02x}", *(f"{lemma} 0" for lemma in lemmas)]
            fields += [f"{len(pointers):03}", *pointers]
            data.append(f"{number:08} 00 {part[0]} {' '.join(fields)} | a gloss")
            for lemma in {lemma.lower().partition("(")[0] for lemma in lemmas}:
                keys.setdefault(lemma, []).append(f"{number:08}")
        index = [
            f"{w} {part[0]} {len(k)} 0 {len(k)} {len(k)} {' '.join(k)}" for w, k in keys.items()
        ]
        (folder / f"data.{part}").write_text("\n".join(data))
        (folder / f"index.{part}").write_text("\n".join(sorted(index)))
        (folder / f"{part}.exc").write_text(IRREGULAR[part])
    return folder


@pytest.fixture(scope="session")
def wordnet(tmp_path_factory):
    return find_wordnet(write_wordnet(tmp_path_factory.mktemp("edits") / "wordnet"))
