import pytest

from minillm.analysis.answers import has_substring, holds_answer, is_right, is_usable
from minillm.analysis.words import sentences

RIGHT = [
    ("It's The  Beatles!", "beatles"),
    ("Beatles", "The Beatles"),
    ("Pat O’Brien", "O'Brien"),
    ("It was Zappa's.", "Zappa"),
    ("l'Italie", "Italie"),
    ("CAFE\u0301", "café"),
    ("the US Electoral College", "U.S. Electoral College"),
    ("T. S. Eliot", "T.S. Eliot"),
    ("in 2014-15", "2014–15"),
    ("1979-80", "80"),
    ("It costs $1.5.", "1.50"),
    ("16801 students", "16,801"),
    ("about .5", "0.5"),
    ("−5 degrees", "-5"),
    ("May 18th, 2018", "May\xa018, 2018"),
    ("ปี ๒๕๖๐", "2560"),
    ("C++, mostly", "C++"),
    ("He rode a horse", "an horse"),
    ("他住在北京。", "北京"),
    ("生于1879年", "1879"),
    ("เขาอยู่ที่เชียงใหม่มานาน", "เชียงใหม่"),
    ("यह भारत है", "भारत"),
    *((reply, "B") for reply in ["B", "b", "(b) Paris", "**B**", "B. Paris, not A", "I think B fits.", "答案是B。"]),
    ("Of A, B and C, the answer is B.", "(B)"),
    ("A is wrong. Answer: B", "B"),
    ("A dog is a pet, so B.", "B"),
    *((reply, "A") for reply in ["A", "A.", "A is right", "It is A, I think", "The answer is a."]),
    *((reply, "no") for reply in ["No", "No, it is not true.", "No it isn't", "The answer is no.", "False"]),
    *((reply, "True") for reply in ["Yes.", "False? No: TRUE!", "True or false? True, with no doubt."]),
    ("That isn’t true.", "false"),
    ("不是。", "否"),
    *((reply, "B") for reply in ["B. John F. Kennedy", "The answer is B, a dog.", "B) Rome\n\nA) is no city."]),
    *((reply, "B") for reply in ["The correct option is B. C has no coast.", "A is wrong, so B.", "B is incorrect."]),
    *((reply, "A") for reply in ["The answer is A since it fits", "Option A describes it"]),
    *((reply, "false") for reply in ["False. If it were true, he would be in.", "False. It would be true only if so."]),
    *((reply, "false") for reply in ["It is not **true**", "It cannot be true.", "If he left then it is false."]),
    *((reply, "no") for reply in ["The answer is no based on the text.", "No. Yes-men are rare.", "No. 3 were left."]),
    ("Yes, it reached No. 1 in May.", "yes"),
]
WRONG = [
    ("I do not know", "no"),
    *((reply, "no") for reply in ["I have no idea", "No one knows", "Yes or no?", "Yes, there is no doubt.", ""]),
    *((reply, "true") for reply in ["untrue", "not true", "Answer only True or False."]),
    *((reply, "true") for reply in ['It is not "True".', "That is never true", "It is not necessarily true."]),
    *((reply, "true") for reply in ["I cannot say whether it is true.", "To see if the claim is true, we first"]),
    ("B is wrong. C is right.", "B"),
    ("It boils at 100 °C", "C"),
    ("A. Rome B. Paris", "A"),
    ("不是", "是"),
    ("ไม่ใช่", "ใช่"),
    ("150", "1.50"),
    ("1.50", "150"),
    ("1.5", "5"),
    ("1,500", "500"),
    ("12.9km", "12"),
    ("-5", "5"),
    ("5", "-5"),
    ("1990", "19"),
    ("a woman", "man"),
    ("I don't know", "Don"),
    ("C", "C++"),
    ("Vitamin C", "Vitamin A"),
    ("1eb2083e6", "eb2083e6"),
    ("भारतीय", "भारत"),
    ("เมา", "มา"),
    *((reply, "A") for reply in ["A dog.", "It is a dog.", "A or B or C?", "A. Rome\nB. Paris", "Not A.", "U.S.A."]),
    *((reply, "B") for reply in ["Bob", "a b c", "A, or perhaps B", "B-52", "Either (A) or (B)", "The answer is C."]),
    ("I think so", "I"),
    ("anything *", "*"),
]


@pytest.mark.parametrize(("reply", "answer"), RIGHT)
def test_a_right_reply(reply, answer):
    assert is_right(reply, ["never", answer])


@pytest.mark.parametrize(("reply", "answer"), WRONG)
def test_a_wrong_reply(reply, answer):
    assert not is_right(reply, [answer])


@pytest.mark.parametrize(
    ("parts", "answer"),
    [
        (["The mill is very old. ", "It was built by Dr. J. Orrin in May. ", "Nobody works there now."], "Orrin"),
        (["这座磨坊很老了。", "它是王大山建造的。", "现在没有人在那里工作。"], "王大山"),
        (["โรงสีนี้เก่าแก่มากแล้ว" * 6 + " ", "ผู้สร้างคือสมชาย ใจดี" + "เมื่อหลายปีก่อน" * 7 + " ", "ไม่มีใครทำงานที่นั่น"], "สมชาย ใจดี"),
    ],
    ids=["English", "Chinese", "Thai"],
)
def test_one_quoted_sentence_counts_and_an_echo_does_not(parts, answer):
    before, supporting, after = parts
    context = "".join(parts)
    assert sentences(context) == [part.strip() for part in parts]
    repeated = f"{supporting}\n{supporting}"
    for reply in (answer, supporting, repeated, supporting + after, f"{answer}\n{context}"):
        assert is_right(reply, [answer], context=context)
    for reply in (context, before + supporting, f"{after}\n{supporting}"):
        assert is_right(reply, [answer])
        assert not is_right(reply, [answer], context=context)
    assert is_right(before + supporting, [before + supporting], context=context)

    # Where the context opens with the answer, an echo would come to it first.
    assert is_right(repeated, [answer], context=supporting + after)
    assert not is_right(supporting + after[:-2], [answer], context=supporting + after)


def test_a_copy_of_the_opening_that_only_the_limit_stops_is_an_echo():
    first = "Anna Orrin was a miller who built a mill by a river after a flood, and who ran it for forty years"
    context = f"{first}. Nobody works there now."
    for reply in ("Anna Orrin", "Anna Orrin was a miller", first, f"{first}.", first.split(",")[0] + "."):
        assert is_right(reply, ["Orrin"], context=context)
    for reply in (first[:-8], f"{first}. Nobody"):
        assert not is_right(reply, ["Orrin"], context=context)
        assert is_right(reply, ["Orrin"], context=f"It is old. {context}")
    assert is_right(first[:-12], [first[:-12]], context=context)


def test_an_echo_of_the_question_is_no_answer():
    question = "Is Rome or Oslo colder?"
    assert not is_right(question, ["Oslo"], question=question)
    assert is_right(f"{question} Oslo.", ["Oslo"], question=question)
    assert is_right("Oslo is colder.", ["Oslo"], question=question)


@pytest.mark.parametrize(
    ("question", "answer"),
    [("Is it true that cats purr?", "yes"), ("Is B the larger?", "B"), ("Which is a city?\nA) Dog\nB) Rome", "B")],
)
def test_an_echo_of_the_question_chooses_nothing_and_hides_no_choice(question, answer):
    assert not is_right(question, [answer], question=question)
    assert is_right(f"{question}\n{answer}", [answer], question=question)


def test_a_passage_holds_whole_words_and_never_a_choice():
    assert holds_answer("A man came.", ["man"])
    assert not holds_answer("A woman said no.", ["man", "A", "no", "*"])
    assert [is_usable(answer) for answer in ("A", "0", "*", "the", "")] == [True, True, False, False, False]


def test_the_published_score_is_as_published():
    assert has_substring("I do not know", ["no"])
    assert has_substring("150", ["1.50"])
    assert not has_substring("O’Brien", ["O'Brien"])
    assert not has_substring("anything", ["*", "the"])
