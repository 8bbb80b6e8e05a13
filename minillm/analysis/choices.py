"""What a reply chooses, where the answer is an option's letter, or yes or no.

Looking for such an answer among a reply's words would find "A" in "A dog", and "no" in "I have no idea".
"""

import unicodedata

import regex

from minillm.analysis.words import folded

_OPTION = regex.compile(r"[(\[]?(\p{LC})[)\]]?\.?")
_NO_NOUN = r"(?!(?:is|was|seems|because|since|as|or|and|nor)\b)"
_AS_A_WORD = rf"(?<!(?i:option|choice) )(?:I \w|A {_NO_NOUN}\p{{Ll}}|a {_NO_NOUN}\w)"  # the pronoun and the article
_ALONE = rf"(?<![\p{{LC}}\p{{N}}'’°-]|\w\.)(?!{_AS_A_WORD})\p{{LC}}(?![\p{{LC}}\p{{N}}\p{{M}}'’+#-]|\.\w)"
_LETTER = rf"(?=\p{{Lu}}|.(?:[)\]]|\W*$)){_ALONE}"  # A small letter must be in brackets, or end the reply.
_LIST = regex.compile(rf"{_ALONE}(?:[)\]]?(?: ?[,/、] ?|,? (?:or|and|nor) )[(\[]?{_ALONE})+")
_THE_ANSWER = r"(?:answer|(?:correct|right|best) (?:option|choice))(?: is| would be|:)"
_STATED = regex.compile(rf"(?i:{_THE_ANSWER}\W*(?:option\W*)?)({_LETTER})")
_NAMED = regex.compile(rf"(?<!(?i:not|n['’]t) \W?){_LETTER}")
_RULED_OUT = regex.compile(r"\W? is (?:wrong|incorrect|not (?:right|correct))\b")
_LABEL = regex.compile(rf"{_LETTER}(?=[).:] *\w)")

# Each pair is a word for yes and a word for no. In the last three, the second word may hold the first.
_PAIRS = (("true", "false"), ("yes", "no"), ("是", "否"), ("是的", "不是"), ("ใช่", "ไม่ใช่"))
_MEANS_YES = {word: word == pair[0] for pair in _PAIRS for word in pair}
_YES_OR_NO = "|".join(_MEANS_YES)
_BOTH = regex.compile(rf"\b(?:{_YES_OR_NO})\W*(?:or|nor|/)\W*(?:{_YES_OR_NO})\b")
_SUPPOSED = regex.compile(
    r"\bwould be \w+ (?=only if\b|if\b|otherwise\b)|\b(?:if|whether|unless)\b(?:(?!\bthen\b)[^,.;:!?\n])*"
)
_AFTER_A_VERDICT = "because|since|as|based|according|but|not|it|he|she|they|i|we|you|the|that|this|there"
_IN_A_PHRASE = rf"no[ -](?!(?:{_AFTER_A_VERDICT})\b)\w|yes-\w|(?<=\w )(?<!is )no\. ?\d"  # no idea, yes-man, at No. 1
_NEGATION = r"(?:\b(?:not|cannot|never)|n['’]t) (?:(?:be|always|quite|necessarily|entirely|actually) )*[*\"'“‘]*"
_VERDICT = regex.compile(rf"({_NEGATION})?\b(?!{_IN_A_PHRASE})({_YES_OR_NO})\b")


def option_of(answer: str) -> str | None:
    """The lower-case letter of an answer such as "B" or "(b)", and None for any other answer."""
    found = _OPTION.fullmatch(folded(answer).strip())
    return found[1] if found else None


def chosen_option(reply: str) -> str | None:
    """The lower-case letter that a reply calls its answer, or opens with, or else is the only one that it names.

    Letters in a list, as in "A or B", choose nothing, and neither does a copy of the options.
    """
    text = _LIST.sub("…", unicodedata.normalize("NFKC", reply))
    if stated := _STATED.findall(text):
        return folded(stated[-1])
    named = list(_NAMED.finditer(text))
    if not named or _lists_options(text):
        return None
    # A letter that is called wrong is still the choice if it is the only one: the question may ask for the wrong one.
    named = [each for each in named if not _RULED_OUT.match(text, each.end())] or named
    opens_with_it = not any(map(str.isalnum, text[: named[0].start()]))
    return folded(named[0][0]) if opens_with_it or len({each[0] for each in named}) == 1 else None


def verdict_of(answer: str) -> bool | None:
    """True for an answer such as "yes" or "True", False for its opposite, and None for any other answer."""
    return _MEANS_YES.get(_bare(answer))


def chosen_verdict(reply: str, answer: str) -> bool | None:
    """Whether a reply's last verdict is yes or no, and None if it gives none. "True or false" is none.

    Nor is what the reply only supposes, as in "if it were true".
    `answer` only says which pair of words was asked for. The other pairs count if the reply has neither of those.
    """
    verdicts = _VERDICT.findall(_SUPPOSED.sub("…", _BOTH.sub("…", folded(reply))))
    asked_for = next(pair for pair in _PAIRS if _bare(answer) in pair)
    if not (counted := [each for each in verdicts if each[1] in asked_for] or verdicts):
        return None
    negation, word = counted[-1]
    return _MEANS_YES[word] != bool(negation)


def _lists_options(text: str) -> bool:
    """True if the first two labels follow each other in the alphabet, which those of "B. John F. Kennedy" do not."""
    labels = list(dict.fromkeys(_LABEL.findall(text)))
    return len(labels) > 1 and ord(labels[1]) == ord(labels[0]) + 1


def _bare(answer: str) -> str:
    return folded(answer).strip().rstrip(".。")
