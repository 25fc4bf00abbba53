"""Matches a generated answer against the right ones. If the match may have missed it, it counts as unparsed."""

import re
import unicodedata
from typing import Any

from acfg.evals.tasks.task import Item, Score

SPACED_LETTER = "0-9a-z\u00df-\u06ff"  # Latin to Arabic. Chinese and Thai have no word boundaries to look for
DECORATION = " *_`\"'\u201c\u201d\u2018\u2019"  # Markdown and quotation marks
LEAD_IN = re.compile(r"\A[\W_]*(the )?(final |correct )?answer( is|[*_]*:)[*_:]* ?")
LABEL = re.compile(r"[(\[]?([a-z])([.):\]][*_]*( |\Z)|[*_]+ | - (?=[a-z]{2})|\Z)")  # "(d)" or "d. lisbon"; not "a dog"
OTHER_LABEL = re.compile(r"\s\(?([a-z])[.)](?:\s|\Z)|answer(?: is|:)[\s*_:(]*([a-z])(?![\w'])(?! [a-z])")
LABELLED_KEY = re.compile(r"\(?([a-z])[.)] (.+)")
# After these words, a letter is part of a name ("b. vitamin c."). After any other word it may be a second choice.
NAME_WITH_LETTER = re.compile(
    r"\b(vitamin|hepatitis|influenza|type|group|class|grade|category|plan|phase|stage|model|series|protein|factor|"
    r"complex|figure|table|section|appendix) [a-z]\b"
)
DIGITS = re.compile(r"\d+(?:[.,]\d+)*")
NUMBER = re.compile(r"([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d+)?")  # unlike a version (1.0.5) or a list (1,2,345)
POWER = re.compile(r"(?<=\d)(?=[\u00b2\u00b3\u00b9\u2070\u2074-\u207b])")


def grade_text(item: Item, answer: dict[str, Any]) -> list[Score]:
    text = answer["text"]
    targets = [re.sub(r"\A\(?([a-z])\)\Z", r"\1", _normalize(target)) for target in item.target]  # the key (D) is D
    line = _normalize(text.strip().partition("\n")[0])
    stated = LEAD_IN.sub("", line).strip(DECORATION)
    exact = line in targets or stated.rstrip(".。!" + DECORATION) in targets
    contains = exact or any(contains_answer(answer.get("uncut", text), target) for target in targets)
    # The key "D. Lisbon" may be answered by "D" or "Lisbon".
    # But "J. Smith" has the same form, so an answer that matches only one part is flagged, and not counted as right.
    halves = [half for target in targets if (key := LABELLED_KEY.fullmatch(target)) for half in key.groups()]
    may_be_missed = contains or stated.strip("().") in halves

    vote = as_vote(stated.rstrip(".。!" + DECORATION))
    if not exact and all(re.fullmatch("[a-z]", target) for target in targets):
        if label := LABEL.match(stated):
            vote = label[1]
            may_be_missed = _names_other_choice(text, label[1], item.question)
            exact = contains = label[1] in targets and not may_be_missed
        elif all(target.isupper() for target in item.target):
            # The answer may name the choice by its text. The article "a" is not the choice A.
            contains = any(re.search(rf"(?<!\w){target.upper()}(?!\w| [a-z])", text) for target in targets)
            may_be_missed = True
    is_cut = answer.get("finish_reason") == "length" and stated and any(target.startswith(stated) for target in targets)
    return [
        Score("exact_match", int(exact), unparsed=not exact and bool(may_be_missed or is_cut), vote=vote),
        Score("contains", int(contains), unparsed=not contains and bool(may_be_missed or is_cut)),
    ]


def _names_other_choice(text: str, label: str, question: str) -> bool:
    """Whether an answer that begins with `label` goes on to list other choices, or to pick one of them."""
    answer = re.split(r"\n\W*(?:question|q:)", text.strip().casefold())[0]  # up to any further question
    # The choice's own text may hold what looks like a label, as "John F. Kennedy" does.
    choice = rf"(?m)(?<![^\s(]){label}[.):] +(\S.*?)\.?(?= \(?{chr(ord(label) + 1)}[.):] | *$)"
    for words in re.findall(choice, question.casefold()):
        answer = re.sub(rf"(?<=[.):*] ){re.escape(words)}(?!\w)", "text", answer, count=1)
    return bool({a or b for a, b in OTHER_LABEL.findall(NAME_WITH_LETTER.sub(r"\1", answer))} - {label})


def leading_letter(text: str) -> str | None:
    """The choice that an answer such as "B. Paris" or "(b)" begins with."""
    label = LABEL.match(LEAD_IN.sub("", _normalize(text.strip().partition("\n")[0])).strip(DECORATION))
    label = label or re.match(r"\s*([B-H](?= )|[A-H](?=[.,]))", text)  # "A dog" and "I think" are words
    return label[1].upper() if label else None


def as_vote(answer: str) -> str:
    """Normalize an answer, so that a majority vote counts its different spellings as one."""
    return _normalize(answer).removeprefix("$")


def contains_answer(text: str, target: str) -> bool:
    """Whether the text contains the target as whole words. "2" is not found in "12", "-2" or "2.5"."""
    before, after = rf"(?<![{SPACED_LETTER}-])(?<!\d[.,])", rf"(?![{SPACED_LETTER}]|[.,]\d)"
    return bool(_normalize(target) and re.search(before + re.escape(_normalize(target)) + after, _normalize(text)))


def _normalize(words: str) -> str:
    words = unicodedata.normalize("NFKC", POWER.sub("^", words))  # NFKC alone would turn 10² into 102
    return DIGITS.sub(_normalize_number, " ".join(words.casefold().split()).rstrip(".。"))


def _normalize_number(digits: re.Match[str]) -> str:
    """Turn "1,000" and "1000.0" into "1000"."""
    return re.sub(r",|\.0+\Z", "", digits[0]) if NUMBER.fullmatch(digits[0]) else digits[0]
