"""Matches a generated answer against the right ones. If the match may have missed it, it counts as unparsed."""

import json
import re
import unicodedata
from itertools import accumulate, takewhile
from string import ascii_lowercase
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
RESULT = re.compile(r"(?<!#)#### *(\S.*)")
CONCLUSION = re.compile(
    r"(?i)(?:[.\n,]|\bso)[\s*_]*(?:the )?(?:final |correct )?answer(?: is|[*_]*:)[*_:]* *(\S.*)\s*\Z"
)
LATEX = re.compile(r"\{(,)\}|\\!|\\([$%])|\\[dt]?frac\{(\d+)\}\{(\d+)\}")
LISTED_LABEL = re.compile(r"(?<![^\s(\[])([a-z])(?:[.):\]]| -) +\S")
USUAL_LABELS = set("abcd")
CURRENCY = "$\u00a3\u00a5\u20ac\u20b9"
# A number with its sign and currency. After a letter, a digit or a bracket, a dash is a hyphen or a subtraction.
NUMBER = re.compile(
    rf"(?:(?<![\w)\]])(?P<sign>-|\A\+|minus |negative ))?(?:(?P<currency>[{CURRENCY}])(?P<late_sign>-)?)?"
    r"(?P<digits>\d+(?:[.,]\d+)*|(?<![\w.])\.\d+)"
)
DECIMAL = re.compile(r"([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d+)?")  # unlike a version (1.0.5) or a list (1,2,345)
GROUPED = re.compile(r"(?<![\d.,])\d{1,3}([\u00a0\u2009\u202f']\d{3})+(?!\d)|(?<![\d.,])(?<!\d )\d{1,3}( 000)+(?! ?\d)")
POWER = re.compile(r"(?<=\d)(?=[\u00b2\u00b3\u00b9\u2070\u2074-\u207b])")
MIXED_FRACTION = re.compile(r"(?<=\d)(?=[\u00bc-\u00be\u2150-\u215e])")
SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2044": "/"})  # the minus sign, the en dash, the fraction slash
SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905


def final_answer(text: str) -> str:
    """The result that a worked solution ends with, as in GSM8K and MATH. Any other text is returned whole."""
    if boxed := _boxed(text):
        return boxed
    results = RESULT.findall(text) or CONCLUSION.findall(text)
    return (results[-1] if results else text).strip()


def _boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depths = accumulate((character == "{") - (character == "}") for character in rest)
    return next((rest[:end].strip() for end, depth in enumerate(depths) if depth < 0), None) if found else None


def is_worked_solution(text: str) -> bool:
    return final_answer(text) != text.strip()


def grade_text(item: Item, answer: dict[str, Any]) -> list[Score]:
    openings = ("{", "[") if any("json_schema" in each.settings for each in item.requests) else ("{", "[{")
    if all(target.startswith(openings) and _json_in(target, target[0]) for target in item.target):
        found = _json_in(answer.get("uncut", answer["text"]), item.target[0][0])
        is_right = found in (_json_in(target, target[0]) for target in item.target)
        return [Score(name, int(is_right), unparsed=not found, vote=found) for name in ("exact_match", "contains")]
    text, results = answer["text"], list(map(final_answer, item.target))
    targets = [re.sub(r"\A\(?([a-z])\)\Z", r"\1", _normalize(result)) for result in results]  # the key (D) is D
    reply = final_answer(text) if any(map(is_worked_solution, item.target)) else text.strip()
    line = "\n".join(reply.split("\n")[: 1 + min(result.count("\n") for result in results)])
    line = _normalize(_boxed(line) or line.removeprefix("#### "))
    stated = LEAD_IN.sub("", line).strip(DECORATION)
    exact = line in targets or any(_is_same(stated.rstrip(".。!" + DECORATION), target) for target in targets)
    contains = exact or any(contains_answer(answer.get("uncut", text), target) for target in targets)
    # The key "D. Lisbon" may be answered by "D" or "Lisbon".
    # But "J. Smith" has the same form, so an answer that matches only one part is flagged, and not counted as right.
    halves = [half for target in targets if (key := LABELLED_KEY.fullmatch(target)) for half in key.groups()]
    numbers = [each[1] for target in targets if (each := re.fullmatch(r"\W?(-?[\d.]+)%?", target))]  # without units
    if len(set(CURRENCY) & set(stated + "".join(targets))) > 1:  # but not in another currency
        numbers = []
    may_be_missed = contains or stated.strip("().") in halves or any(contains_answer(text, each) for each in numbers)

    vote = as_vote(stated.rstrip(".。!" + DECORATION))
    if not exact and all(re.fullmatch("[a-z]", target) for target in targets):
        if label := LABEL.match(stated):
            vote = label[1]
            may_be_missed = _names_other_choice(text, label[1], item.question)
            exact = contains = label[1] in targets and not may_be_missed
        elif all(result.isupper() for result in results):
            # The answer may name the choice by its text. The article "a" is not the choice A.
            contains = any(re.search(rf"(?<!\w){target.upper()}(?!\w| [a-z])", text) for target in targets)
            may_be_missed = True
    is_cut = answer.get("finish_reason") == "length" and stated and any(target.startswith(stated) for target in targets)
    return [
        Score("exact_match", int(exact), unparsed=not exact and bool(may_be_missed or is_cut), vote=vote),
        Score("contains", int(contains), unparsed=not contains and bool(may_be_missed or is_cut)),
    ]


def _json_in(text: str, opening: str) -> str | None:
    """The text's first JSON object or array, in one spelling: its spacing, the order of keys and `.0` do not count."""
    decoder = json.JSONDecoder(parse_float=lambda digits: int(x) if (x := float(digits)).is_integer() else x)
    try:
        return json.dumps(decoder.raw_decode(text, text.index(opening))[0], sort_keys=True)
    except (ValueError, RecursionError):
        return None


def _names_other_choice(text: str, label: str, question: str) -> bool:
    """Whether an answer that begins with `label` goes on to list other choices, or to pick one of them."""
    answer = re.split(r"\n\W*(?:question|q:)", text.strip().casefold())[0]  # up to any further question
    # The choice's own text may hold what looks like a label, as "John F. Kennedy" does.
    choice = rf"(?m)(?<![^\s(]){label}[.):] +(\S.*?)\.?(?= \(?{chr(ord(label) + 1)}[.):] | *$)"
    for words in re.findall(choice, question.casefold()):
        answer = re.sub(rf"(?<=[.):*] ){re.escape(words)}(?!\w)", "text", answer, count=1)
    answer = re.sub(rf"\A\W*{label}\W+[a-z]\. (?=[a-z]{{2}})", "", answer)  # an initial, as in "B. E. coli"
    labels = listed_labels(question) or USUAL_LABELS  # "World War I." names no choice
    found = OTHER_LABEL.findall(NAME_WITH_LETTER.sub(r"\1", answer))
    return any(listed in labels - {label} or picked not in ("", label) for listed, picked in found)


def listed_labels(question: str) -> set[str]:
    """The letters of the choices that a question lists."""
    found = set(LISTED_LABEL.findall(question.casefold().replace("\\n", "\n")))
    return set(takewhile(found.__contains__, ascii_lowercase)) if {"a", "b"} <= found else set()


def _is_same(stated: str, target: str) -> bool:
    """Whether two normalized answers are equal. Only one of them needs to give a number's currency."""
    if stated in SMALL_NUMBERS and target.isdigit():
        stated = str(SMALL_NUMBERS.index(stated))
    return stated == target or _without_currency(stated) == target or stated == _without_currency(target)


def _without_currency(text: str) -> str:
    return re.sub(rf"\A[{CURRENCY}](?=-?\d)", "", text)


def leading_letter(text: str) -> str | None:
    """The choice that an answer such as "B. Paris" or "(b)" begins with."""
    label = LABEL.match(LEAD_IN.sub("", _normalize(text.strip().partition("\n")[0])).strip(DECORATION))
    label = label or re.match(r"\s*([B-H](?= )|[A-H](?=[.,]))", text)  # "A dog" and "I think" are words
    return label[1].upper() if label else None


def as_vote(answer: str) -> str:
    """Normalize an answer, so that a majority vote counts its different spellings as one."""
    return _without_currency(_normalize(answer))


def contains_answer(text: str, target: str) -> bool:
    """Whether the text contains the target as whole words. "2" is not found in "12", "-$2", "2.5" or "1/2"."""
    target = _normalize(target)
    before, after = rf"(?<![{SPACED_LETTER}-])", rf"(?![{SPACED_LETTER}])"
    if re.match(rf"[{CURRENCY}]?-?\d", target):
        before += r"(?<!\d[.,/:^])(?<!sqrt\{)"
    if target[-1:].isdigit():
        after += r"(?![.,/:]\d|\^| \d+/\d| (hundred|thousand|[mb]illion|trillion)\b)"
    texts = text, re.sub(r"(?<=\w)\u2013", " ", text)  # unlike a hyphen, an en dash does not join two words
    return any(target and re.search(before + re.escape(target) + after, _normalize(each)) for each in texts)


def _normalize(words: str) -> str:
    words = LATEX.sub(lambda match: "/".join(filter(None, match.groups())), words)
    words = GROUPED.sub(lambda match: re.sub(r"\D", "", match[0]), words)
    words = MIXED_FRACTION.sub(" ", POWER.sub("^", words))  # NFKC alone would turn 10² into 102
    words = unicodedata.normalize("NFKC", words).translate(SIGNS)
    return NUMBER.sub(_normalize_number, " ".join(words.casefold().split()).rstrip(".。"))


def _normalize_number(number: re.Match[str]) -> str:
    """Turn "1,000" and "+1000.0" into "1000", ".50" into "0.5", and "-$5" into "$-5"."""
    digits = number["digits"]
    if DECIMAL.fullmatch(digits):
        whole, _, fraction = digits.replace(",", "").partition(".")
        digits = f"{whole or 0}.{fraction}".rstrip("0").rstrip(".")
    is_negative = number["late_sign"] or number["sign"] not in (None, "+")
    return f"{number['currency'] or ''}{'-' if is_negative else ''}{digits}"
