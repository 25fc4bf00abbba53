import re


def score(doc, responses):
    """Right if the answer's words stand in the text, whatever their case, articles or plural s."""
    return {"contains": int(_words(doc["correct_answer"]) in _words(responses[0]))}


def _words(text):
    words = [word.removesuffix("s") for word in re.findall(r"\w+", text.lower()) if word not in ("a", "an", "the")]
    return f" {' '.join(words)} "
