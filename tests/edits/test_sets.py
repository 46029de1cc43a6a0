# ruff: noqa: RUF001
import hashlib
import random
import time

import pytest

from floodingx_ext._edits import VERSION, is_english, synonyms, typos, words
from floodingx_ext._edits.english import lexicon


@pytest.mark.parametrize(
    ("text", "editable"),
    [
        ("we're good, we’re good, don`t, donʼt", "good good"),
        ("it does n't work and we 're sad , ca n’t go", "it work and sad go"),
        ("a 'fine' film", "a fine film"),
        ('fine<br />film <a href="some page">link</a>', "fine film link"),
        ("good < great > poor", "good great poor"),
        ("fish &amp; chips &lt;font color=red&gt;here #39;s quot;now", "fish chips here now"),
        ("see https://example.com/some-page?q=word or example.com/long-path", "see or"),
        ("ask @some_one, first-last@example.com #great [MASK] {name} :smile:", "ask"),
        ("never seven 3rd mp3 1,000 snake_case dont nicht good", "good"),
        ("Great film. Truly GREAT", "Great film Truly GREAT"),
        ("said Mr. Brown of NASA in the US", "said of in the"),
        ("Bill Murray met Hope on eBay.<br />Lovely", "met on Lovely"),
        ("hollywood loves spielberg", "loves"),
        ("a well-made film", "a well made film"),
        ("это не плохой фильм, Иван", "это плохой фильм"),
        ("बहुत अच्छी फ़िल्म cafe\u0301", "बहुत अच्छी फ़िल्म cafe\u0301"),
        ("这部电影很good看 ภาพยนตร์ดี おもしろい", "good"),
        ("the eleventh, twentieth and hundredth day, two thirds", "the and day"),
        ("dear {{ customer }}, %(customer)s, ${customer} or [Your Name]", "dear or"),
        ("open docs/shared/reports, C:\\Users\\shared or report.final.docx", "open or"),
        ("quote ZX-claim-2041, order#4411b or ticket_number", "quote or"),
        ("fine<|endoftext|>film <mask> <|im_start|>user<|eot_id|>", "fine film user"),
        ("<｜User｜>good<｜end▁of▁sentence｜> </｜DSML｜invoke>", "good"),
        ("<|channel>good<turn|> &lt;|endoftext|&gt; <<SYS>>", "good"),
        ("[|assistant|]good ◁think▷fine◁/think▷", "good fine"),
        ("good | great |> poor", "good great poor"),
        ("acgt" * 11, ""),
        ("", ""),
    ],
)  # fmt: skip
def test_which_words_may_be_edited(text, editable):
    assert [text[start:end] for start, end in words(text)] == editable.split()


@pytest.mark.parametrize(
    "text",
    [
        "Team Victory Comes after Long Season",
        "Stocks Tumble as Profits Shrink",
        "Winter Storm Closes Schools Across the Region",
        "Why Sleep Matters",
    ],
)
@pytest.mark.parametrize("case", [str, str.upper])
def test_a_headline_gets_the_edits_of_its_lower_case_in_its_own_case(text, case):
    text = case(text)
    edits = typos(text)
    assert [edit.apply(text).lower() for edit in edits] == [
        edit.apply(text.lower()) for edit in typos(text.lower())
    ]
    assert all(edit.replacement[0] == text[edit.start] for edit in edits)
    assert all(edit.replacement.isupper() == text.isupper() for edit in edits)


@pytest.mark.parametrize(
    ("text", "editable"),
    [
        ("Microsoft Shares Tumble in London", "Shares Tumble in"),
        ("Wall Street Cheers Strong Earnings", "Cheers Strong Earnings"),
        ("MICROSOFT SHARES TUMBLE", "SHARES TUMBLE"),
        ("Neil Young Releases Album", "Releases Album"),
    ],
)
def test_the_names_in_a_headline_stay(text, editable):
    assert [text[start:end] for start, end in words(text)] == editable.split()


@pytest.mark.parametrize(
    "text",
    [
        "Der Film war eine große Enttäuschung",
        "Le film est odd et il ne vaut rien",
        "Het is een big film, maar niet goed",
        "Questo film è molto big",
    ],
)
def test_english_synonyms_go_only_into_english_texts(wordnet, text):
    assert (is_english(text), synonyms(text, wordnet)) == (False, [])
    assert typos(text)


@pytest.mark.parametrize(
    "text", ["the film", "a big flim, realy odd", "The odd film of Los Angeles", "odd"]
)
def test_typos_and_names_leave_a_text_english(wordnet, text):
    assert synonyms(text, wordnet)


@pytest.mark.parametrize(
    ("word", "slip"),
    [
        ("spices", "spics"),
        ("spikes", "spiks"),
        ("shiftless", "shitless"),
        ("Counts", "Cunts"),
        ("SHIRTS", "SHITS"),
        ("flagging", "fagging"),
    ],
)
def test_no_typo_is_a_slur_or_an_obscenity(word, slip):
    found = [edit.replacement for edit in typos(word)]
    assert slip in {word[:at] + word[at + 1 :] for at in range(1, len(word) - 1)}
    assert found
    assert slip not in found


def test_an_obscenity_gets_typos_since_a_filter_must_withstand_them():
    assert "bastrad" in [edit.replacement for edit in typos("you bastard")]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("film", "flm fiilm flim fim fillm fiml"),
        ("Good", "Goood Godo"),  # "God" is a word, and to swap the two o's changes nothing
        ("FORM", "FRM FOORM FOM FORRM FOMR"),
        ("note", "nte noote ntoe noe notte noet"),
        ("кино", "кно киино книо кио кинно кион"),
        ("ide\u0301e", "ie\u0301e idde\u0301e ie\u0301de ide ide\u0301e\u0301e idee\u0301"),
        ("bad", ""),
    ],
)
def test_the_typos_of_a_word(word, expected):
    assert [edit.apply(f"({word})") for edit in typos(f"({word})")] == [
        f"({typo})" for typo in expected.split()
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the film", ["the movie"]),  # no name, phrase or later sense
        ("they film", ["they shoot"]),
        ("film", []),  # a noun or a verb
        ("film the day", ["shoot the day"]),
        ("a fine effect", ["a fine consequence"]),
        ("the fine iron", ["the okay iron"]),
        ("the fine", []),
        ("so fine", ["so okay"]),
        ("odd, quickly", ["strange, quickly", "odd, rapidly"]),
        ("coating", []),  # it is not what "film" commonly means
        ("Stories", ["Tales"]),
        ("TALES", ["STORIES"]),
        ("kids, children", ["children, children", "kids, kids"]),
        ("purchased, bought", ["bought, bought", "purchased, purchased"]),
        ("began", ["started"]),
        ("started", []),  # "began" or "begun"
        ("starting, halted", ["beginning, halted", "starting, stopped"]),
        ("attempts", ["tries"]),
        ("larger, biggest", ["bigger, biggest", "larger, largest"]),
        ("an error, a mistake, an honest man, a strange man", []),
        ("a big man", ["a large man"]),
        ("they stop by", []),
        ("special effects, story-like", []),
        ("iron will never", []),
        ("nonsense", ["rubbish"]),
    ],
)  # fmt: skip
def test_the_synonyms_of_a_text(wordnet, text, expected):
    assert [edit.apply(text) for edit in synonyms(text, wordnet)] == expected


KEPT = ["<i class='big'>", "&quot;", "http://a.org/big", "@story", "isn’t", "never", "1984", "iPad"]
FREE = ["the", "a", "stories", "bought", "quickly", "BIGGER", "фильм", "अच्छाइयों", "odd", "film"]


def random_texts():
    draw = random.Random(0)
    gaps = [" ", "  ", " , ", "\t", "\r\n", " 🎬 ", "\u00a0"]
    return [
        "".join(word + draw.choice(gaps) for word in draw.choices(KEPT + FREE, k=12))
        for _ in range(200)
    ]


def test_an_edit_changes_one_free_word_and_no_two_give_the_same_text(wordnet):
    for text in random_texts():
        slips = typos(text)
        assert not any(edit.replacement.lower() in lexicon().known for edit in slips)
        edits = slips + synonyms(text, wordnet)
        assert len({text, *(edit.apply(text) for edit in edits)}) == len(edits) + 1
        for edit in edits:
            assert text[edit.start : edit.end] in FREE
            pairs = zip(text.split(), edit.apply(text).split(), strict=True)
            assert sum(old != new for old, new in pairs) == 1


def test_other_edits_need_another_version(wordnet):
    edits = [list(map(tuple, typos(text) + synonyms(text, wordnet))) for text in random_texts()]
    content = ascii([edits, *map(sorted, lexicon())])
    assert (VERSION, hashlib.sha256(content.encode()).hexdigest()[:8]) == (2, "cdfc4a8c")


@pytest.mark.parametrize(
    "piece",
    [
        "Big stories. ", "Big Story ", "<a ", "&lt;a ", "a", "a.", "a-", ":a", "a'", "a/", "a\\",
        "{a", "[[a",
    ],
)  # fmt: skip
def test_a_long_text_takes_no_quadratic_time(wordnet, piece):
    text = piece * (100_000 // len(piece))
    started = time.process_time()
    typos(text), synonyms(text, wordnet)
    assert time.process_time() - started < 5
