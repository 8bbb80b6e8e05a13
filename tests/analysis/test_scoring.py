import pytest
import torch

from minillm.analysis.retrieval import NEEDLES, Needle, Trial, score_trial, stop_rule

KEY = NEEDLES[0]
CODE = Needle("The door code is 4812 today.", "What is the door code?", "4812")
TEAPOT = Needle("灯塔的钥匙藏在蓝色茶壶下面。", "钥匙在哪里？", "蓝色茶壶下面")


def trial_of(needle):
    where = {"length": 0, "depth": 0, "achieved_depth": 0, "reply_start": ""}
    return Trial(needle=needle, prompt_ids=[7] * 10 + [7, 8, 7, 9, 5], span=range(10, 14), **where)


def judged(tokenizer, needle, reply, gate="distinctive"):
    ids = tokenizer.encode(reply, start_token=False)
    return score_trial(tokenizer, trial_of(needle), ids, torch.zeros(len(ids), 1, 1, dtype=torch.long), gate)


def test_a_head_scores_each_position_of_the_answer_once(tokenizer):
    strongest = {
        "copies all, and two tokens again": ([10, 11, 12, 13, 10, 11], 1.0),
        "takes both sevens from one place": ([10, 11, 10, 13, 10, 11], 0.75),
        "looks at the answer one step late": ([0, 10, 11, 12, 13, 10], 0.0),
        "finds the right token outside the answer": ([9, 0, 9, 0, 15, 16], 0.0),
    }
    keys, expected = zip(*strongest.values(), strict=True)
    outcome = score_trial(tokenizer, trial_of(KEY), [7, 8, 7, 9, 7, 8], torch.tensor(keys).T[:, None])
    assert outcome.scores.tolist() == [list(expected)]


@pytest.mark.parametrize(
    ("needle", "reply", "passed"),
    [
        (KEY, KEY.answer, True),
        (KEY, "Sure! According to the text, it is UNDER A CRACKED BLUE TEAPOT.", True),
        (KEY, f"{KEY.answer}. Lighthouses are tall, and this one has been standing for many years.", True),
        (KEY, "the keeper hides it under a mat behind the door", False),
        (KEY, "blue blue blue teapot", False),
        (KEY, KEY.question, False),
        (KEY, "</s>", False),
        (CODE, "It is 4812.", True),
        (CODE, "The door code is 48123 today.", False),
        (Needle("It is a red kite.", "What is it?", "red kite"), "a green kite", False),  # exactly half
        (Needle("The band is The Who.", "Which band?", "The Who"), "the who", True),  # no distinctive word
        (TEAPOT, "在蓝色的茶壶下面", True),
        (TEAPOT, "在门下面", False),
    ],
)
def test_the_gate(tokenizer, needle, reply, passed):
    assert judged(tokenizer, needle, reply).passed is passed


def test_the_papers_gate_counts_every_word(tokenizer):
    outcome = judged(tokenizer, KEY, "under a blue mat behind the door", "paper")
    assert (outcome.passed, outcome.recall, outcome.distinctive_recall) == (True, pytest.approx(500 / 9), 20)


@pytest.mark.parametrize(("reply", "over"), [("\n \n", False), ("\n\nunder a", False), ("\nunder\n", True)])
def test_a_reply_ends_at_the_first_line_break_after_text(tokenizer, reply, over):
    assert stop_rule(tokenizer)(tokenizer.encode(reply, start_token=False)) is over
