"""The parts of a text that are not prose: markup, addresses, placeholders, paths and codes."""

import re

BLANK = "\0"

_MARKUP = r"""
      </?[A-Za-z!?|\uff5c][^<>]*>                           # also <|im_end|>, with either bar
    | ◁/?\w+▷
    | &lt;/?[A-Za-z|\uff5c](?:(?!&[lg]t;).)*&gt;
    | &\#?\w+; | \b(?:quot|amp|nbsp); | \#\w+(?:;s\b)? | :\w+:
    | -[lr][rsc]b-                                          # Treebank's brackets
"""
_ADDRESS = r"(?<![^\s<>])[^\s<>]*(?:@|://|www\.|\w\.\w+/)[^\s<>]*"
_PLACEHOLDER = r"""
      \{[^{}\n]{1,80}\} | <%[^<>]*%> | \[\[[^\[\]\n]*\]\]   # templates
    | \[[/|]?\w+\|?\] | \[[A-Z]\w*(?:[ ][A-Z]\w*){1,3}\]    # [MASK], [Your Name]
    | %\(\w+\)\w | %\w+% | \$\(?[A-Za-z]\w* | \*\|\w+\|\*
    | `[^`\s]+` | (?<!\S)(?:--|[:.])[a-z][\w-]*             # `make`, --force, :name, .profile
"""
# One backslash between words makes no path: some corpora have it for a line break.
_PATH = r"""
    (?<![\w.-]) (?: [\w.-]*(?:/[\w.-]+)+ | [\w.-]+/
                  | (?:[A-Za-z]:|\\\\[\w.-]+|[\w.-]+\\[\w.-]+)(?:\\[\w.-]+)+ )
"""
_JOINED = r"(?<!\w)\w+(?:[-.=\#]\w+)+"
_SIGNS = re.compile(r"[<◁&;#:@{\[%$|`/\\=]|[-.]\w")  # most texts have none, and need no search
_VERBATIM = re.compile(
    f"{_MARKUP} | {_ADDRESS} | {_PLACEHOLDER} | {_PATH} | (?P<joined>{_JOINED})", re.VERBOSE
)
_COUNT = re.compile(r"\d{1,3}(?:\.\d+)?(?:st|nd|rd|th)?-")
_SIGN_OF_A_CODE = re.compile(r"[\d_=]|\.(?:[a-z]{1,8}|[A-Z]{3,4})$")


def prose(text: str) -> str:
    """Return ``text`` with ``BLANK`` for each character that must stay as it is.

    >>> prose("a 10-year claim-2041 in docs/old").replace(BLANK, "_")
    'a 10-year __________ in ________'
    """
    return _VERBATIM.sub(_blanked, text) if _SIGNS.search(text) else text


def _blanked(found: re.Match[str]) -> str:
    if joined := found["joined"]:
        count = _COUNT.match(joined)
        if not _SIGN_OF_A_CODE.search(joined, count.end() if count else 0):
            return joined
    return BLANK * len(found[0])
