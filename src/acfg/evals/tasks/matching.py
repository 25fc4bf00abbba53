"""Whether a written answer is one of the right ones. Where our reading may have missed it, it counts as unparsed."""

import re
import unicodedata
from typing import Any

from acfg.evals.tasks.task import Item, Score

SPACED_LETTER = "0-9a-z\u00df-\u06ff"  # Latin to Arabic. In Chinese or Thai, a word has no edges to look for
DECORATION = " *_`\"'\u201c\u201d\u2018\u2019"  # Markdown and quotation marks
LEAD_IN = re.compile(r"\A[\W_]*(the )?(final |correct )?answer( is|[*_]*:)[*_:]* ?")
LABEL = re.compile(r"[(\[]?([a-z])([.):\]][*_]*( |\Z)|[*_]+ | - (?=[a-z]{2})|\Z)")  # "(d)" or "d. lisbon"; not "a dog"
OTHER_LABEL = re.compile(r"\s\(?([a-z])[.)](?:\s|\Z)|answer(?: is|:)[\s*_:(]*([a-z])(?![\w'])(?! [a-z])")
LABELLED_KEY = re.compile(r"\(?([a-z])[.)] (.+)")
# After these, a letter is part of a name ("b. vitamin c."). After any other word it may be a second choice.
NAME_WITH_LETTER = re.compile(
    r"\b(vitamin|hepatitis|influenza|type|group|class|grade|category|plan|phase|stage|model|series|protein|factor|"
    r"complex|figure|table|section|appendix) [a-z]\b"
)
DIGITS = re.compile(r"\d+(?:[.,]\d+)*")
NUMBER = re.compile(r"([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d+)?")  # unlike a version (1.0.5) or a list (1,2,345)
POWER = re.compile(r"(?<=\d)(?=[\u00b2\u00b3\u00b9\u2070\u2074-\u207b])")


def grade_text(item: Item, answer: dict[str, Any]) -> list[Score]:
    text = answer["text"]
    rights = [re.sub(r"\A\(?([a-z])\)\Z", r"\1", _plain(right)) for right in item.target]  # the key (D) is D
    line = _plain(text.strip().partition("\n")[0])
    stated = LEAD_IN.sub("", line).strip(DECORATION)
    exact = line in rights or stated.rstrip(".。!" + DECORATION) in rights
    contains = exact or any(holds(answer.get("uncut", text), right) for right in rights)
    # A key such as "D. Lisbon" may be answered by either half. But so may "J. Smith" seem to be, so it is only flagged.
    halves = [half for right in rights if (key := LABELLED_KEY.fullmatch(right)) for half in key.groups()]
    is_missed = contains or stated.strip("().") in halves

    vote = as_vote(stated.rstrip(".。!" + DECORATION))
    if not exact and all(re.fullmatch("[a-z]", right) for right in rights):
        if label := LABEL.match(stated):
            vote = label[1]
            is_missed = _names_other_choice(text, label[1], item.question)
            exact = contains = label[1] in rights and not is_missed
        elif all(right.isupper() for right in item.target):
            # It may have named the choice by its text. The article "a" is not the choice A.
            contains = any(re.search(rf"(?<!\w){right.upper()}(?!\w| [a-z])", text) for right in rights)
            is_missed = True
    is_cut = answer.get("finish_reason") == "length" and stated and any(right.startswith(stated) for right in rights)
    return [
        Score("exact_match", int(exact), unparsed=not exact and bool(is_missed or is_cut), vote=vote),
        Score("contains", int(contains), unparsed=not contains and bool(is_missed or is_cut)),
    ]


def _names_other_choice(text: str, label: str, question: str) -> bool:
    """Whether an answer that begins with `label` goes on to list other choices, or to pick one of them."""
    own = re.split(r"\n\W*(?:question|q:)", text.strip().casefold())[0]  # a next question is not part of the answer
    # The choice's own text may hold what looks like a label, as "John F. Kennedy" does.
    choice = rf"(?m)(?<![^\s(]){label}[.):] +(\S.*?)\.?(?= \(?{chr(ord(label) + 1)}[.):] | *$)"
    for words in re.findall(choice, question.casefold()):
        own = re.sub(rf"(?<=[.):*] ){re.escape(words)}(?!\w)", "text", own, count=1)
    return bool({a or b for a, b in OTHER_LABEL.findall(NAME_WITH_LETTER.sub(r"\1", own))} - {label})


def leading_letter(text: str) -> str | None:
    """The choice that an answer such as "B. Paris" or "(b)" begins with."""
    label = LABEL.match(LEAD_IN.sub("", _plain(text.strip().partition("\n")[0])).strip(DECORATION))
    label = label or re.match(r"\s*([B-H](?= )|[A-H](?=[.,]))", text)  # "A dog" and "I think" are words
    return label[1].upper() if label else None


def as_vote(answer: str) -> str:
    """Equal for answers that a majority vote counts as one."""
    return _plain(answer).removeprefix("$")


def holds(text: str, right: str) -> bool:
    """As whole words, and not inside a longer number: 2 is not found in 12, -2 or 2.5."""
    before, after = rf"(?<![{SPACED_LETTER}-])(?<!\d[.,])", rf"(?![{SPACED_LETTER}]|[.,]\d)"
    return bool(_plain(right) and re.search(before + re.escape(_plain(right)) + after, _plain(text)))


def _plain(words: str) -> str:
    words = unicodedata.normalize("NFKC", POWER.sub("^", words))  # which alone would turn 10² into 102
    return DIGITS.sub(_plain_number, " ".join(words.casefold().split()).rstrip(".。"))


def _plain_number(digits: re.Match[str]) -> str:
    """1,000 and 1000.0 are 1000."""
    return re.sub(r",|\.0+\Z", "", digits[0]) if NUMBER.fullmatch(digits[0]) else digits[0]
