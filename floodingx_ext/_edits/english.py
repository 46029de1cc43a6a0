"""Word lists. They ship with the package, so that no figure depends on what is installed."""

import functools
import gzip
from importlib import resources
from typing import NamedTuple


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


class Lexicon(NamedTuple):
    """Words in lower case, with their inflections. Each of the first three holds the one before."""

    common: frozenset[str]
    familiar: frozenset[str]
    known: frozenset[str]
    names: frozenset[str]


@functools.cache
def lexicon() -> Lexicon:
    packed = resources.files("floodingx_ext._edits").joinpath("english.txt.gz").read_bytes()
    common, more, rare, names = map(_set, gzip.decompress(packed).decode().splitlines())
    familiar = common | more
    return Lexicon(common, familiar, familiar | rare, names - familiar)


# After the English ones come those of German, French, Spanish, Portuguese, Italian and Russian.
NEGATIONS = _set("""
    no not non nor never neither none nothing nobody nowhere without cannot hardly barely scarcely
    aint arent cant couldnt didnt doesnt dont hadnt hasnt havent isnt mustnt neednt shouldnt wasnt
    werent wont wouldnt
    nicht nichts kein keine keinem keinen keiner keines nie niemals niemand ohne
    ne pas jamais rien aucun aucune sans nada nadie nunca jamás ningún ninguna ninguno tampoco
    não nenhum nenhuma ninguém mai niente nulla nessun nessuna nessuno senza
    не ни нет без нельзя никак никогда никто ничего ничто
""")
NUMBERS = _set("""
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety
    hundred thousand million billion trillion dozen hundreds thousands millions billions dozens
    half once twice first second third fourth fifth sixth seventh eighth ninth tenth
""")

# WordNet lacks the function words, and so takes "will" for a noun and "does" for deer.
DETERMINERS = _set("a an the my your his its our their every each any some another no")
BEFORE_NOUNS = DETERMINERS | _set("this 's of in on at by for from with without into about")
BEFORE_VERBS = _set("i we they he she who can could may might must shall should will would n't")
DEGREES = _set("very too so quite rather pretty")
BEFORE_ADJECTIVES = DEGREES | _set("is are was were more most less least")
PARTICLES = _set("""
    about across after against along around as at away back by down for from in into like of off on
    onto out over that through to together up upon with
""")
FUNCTION_WORDS = BEFORE_NOUNS | BEFORE_VERBS | BEFORE_ADJECTIVES | PARTICLES | _set("""
    am be been being do does did done doing have has had having get gets got getting going ought
    used it ones you me him her us them this these those there here what which whom whose when where
    why how and but or if than then though although while because since unless until whether yet
    still all both either few little lot lots many much other others own same several such enough
    even ever just only else also well far way above below before behind between beyond inside
    outside near past under within despite
""")  # fmt: skip

# WordNet marks most obscenities and slurs, but not these.
OFFENSIVE = _set("""
    anus arse arsehole ass asshole bastard bitch bitchy blackamoor bloody boob bugger bum bunghole
    bushwhacker butt clit cock coon crap crappy cretin cripple crippled cunt damn damned darky dick
    douche dyke fag faggot fairy fart floozy freaking frigging fuck fucking gay goddamn goddamned
    gyp gypsy harlot hillbilly homo hooker horny hussy hustler idiot imbecile loony madhouse midget
    mongoloid mongrel moron moronic mulatto negro niggard niggardly nympho oriental pansy pecker
    piddle piss pissed prick puss pussy queer queerly rape retard retarded screw shit shitty sissy
    queerness gayness
    slattern slut sodding spastic squaw streetwalker tart tit tramp turd twat wench whore whorehouse
""")
