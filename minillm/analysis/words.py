"""Words, in any script. Unicode's character properties say which scripts are written without spaces."""

import unicodedata
from collections import Counter
from itertools import pairwise

import regex

# Lines may break between these letters (Unicode's annex 14), because no space marks where their words end.
_SYLLABIC = r"\p{lb=ID}\p{lb=CJ}\p{lb=NS}\p{Hangul}"  # Han, kana, Yi; Korean words have their particles attached
_ALPHABETIC = r"\p{lb=SA}\p{lb=AK}\p{lb=AP}\p{lb=AS}\p{Tibetan}"  # Thai, Lao, Khmer, Burmese, Javanese and the like
_UNSPACED = rf"[[\p{{L}}\p{{Nl}}]&&[{_SYLLABIC}{_ALPHABETIC}]--\p{{Latin}}]"
_SPACED = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_LEADING_VOWEL = r"\p{Logical_Order_Exception}"  # It is written before the consonant that it belongs to.
_CHARACTER = rf"{_LEADING_VOWEL}?{_UNSPACED}\p{{M}}*"

# A pattern for the least that can be a word: a run of letters and digits, or one character of a script without spaces.
UNIT = rf"(?V1:{_CHARACTER}|{_SPACED}[{_SPACED}\p{{M}}]*)"
UNSPACED_ENDING = rf"(?V1:(?!\p{{Hangul}}){_CHARACTER})"  # a character that the next word follows without a space
_UNIT = regex.compile(UNIT)
_RUN_OR_UNIT = regex.compile(rf"((?:(?=[{_ALPHABETIC}]){_CHARACTER}){{2,}})|({UNIT})")
_INSIDE_A_UNIT = regex.compile(rf"(?V1)(?=\p{{M}})|(?<={_LEADING_VOWEL})|(?<={_SPACED}\p{{M}}*)(?={_SPACED})")
_SENTENCE_END = regex.compile(
    r"(?<!\b\p{Lu}\p{Ll}?|\bMrs)[.!?][\p{Pf}\"')]*\s+(?![\s\p{Ll}])"  # not that of "J. Smith" or "Dr. Grey"
    r"|(?![.!?])\p{Sentence_Terminal}|[།\n]"
    # Thai and Lao end a sentence with a space, but have those within one too. So a long stretch is taken for one.
    r"|[\p{Thai}\p{Lao}][^\n\p{Sentence_Terminal}]{120,400}? (?=[\p{Thai}\p{Lao}])"
)
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")

_FUNCTION_WORDS = """
    a an the this that these those some any each every all both such other another
    i me my we us our you your he him his she her it its they them their who whom whose which what there here s t
    am is are was were be been being do does did have has had will would shall should can could may might must
    and or but so if as than then because while when where why how also too very just once
    of to in on at by for with from into onto over under above below behind before after between among about
    around near beside during through across against along up down out off within upon
    的 了 是 在 和 与 有 把 被 着 也 都 就 个 这 那 他 她 它 们 の は が を に で と も
"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())


def folded(text: str) -> str:
    """Return the text in one letter case and one Unicode form, without soft hyphens and other invisible characters."""
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold()


def words(text: str) -> list[str]:
    """Split a text into lower-case words. In Chinese, Japanese and Korean, each character counts as a word.

    In an alphabet without spaces, such as Thai, each two neighbouring characters do, as any text has most single ones.
    """
    found: list[str] = []
    for run, unit in _RUN_OR_UNIT.findall(folded(text)):
        found += map("".join, pairwise(_UNIT.findall(run))) if run else [unit]
    return found


def sentences(text: str) -> list[str]:
    """Split a text after each sentence and each line, and drop the parts that are blank."""
    cuts = [0, *(end.end() for end in _SENTENCE_END.finditer(text)), len(text)]
    return [part for start, stop in pairwise(cuts) if (part := text[start:stop].strip())]


def boundary_before(text: str, offset: int, reach: int = 40) -> int:
    """The last offset up to this one that cuts no word and no letter from its marks, if one is within reach."""
    offsets = range(offset, max(offset - reach, 0), -1)
    return next((each for each in offsets if not _INSIDE_A_UNIT.match(text, each)), offset)


def distinctive_words(answer: str, question: str) -> list[str]:
    """The words that a reply cannot get from the question or from grammar; all of them if there are none."""
    given = FUNCTION_WORDS.union(words(question))
    return [word for word in words(answer) if word not in given] or words(answer)


def recall(wanted: list[str], reply: str) -> float:
    """ROUGE-1 recall from 0 to 100, without stemming."""
    # A Thai word of one character is among the reply's units, and not among its pairs.
    units: list[str] = _UNIT.findall(folded(reply))
    said = Counter(words(reply)) | Counter(units)
    return 100 * (Counter(wanted) & said).total() / len(wanted)


def find_phrase(phrase: str, text: str, *, ignore_case: bool = False) -> list[int]:
    """Where the phrase starts in the text, as whole words ("red" is not in "hundred") and across line breaks.

    In a script without spaces it may start and end at any character, but never between a letter and its marks.
    """
    pattern = r"\s+".join(map(regex.escape, phrase.split()))
    matches = regex.finditer(pattern, text, regex.IGNORECASE if ignore_case else 0, overlapped=True)
    return [match.start() for match in matches if not any(_INSIDE_A_UNIT.match(text, end) for end in match.span())]
