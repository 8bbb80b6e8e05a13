import pytest
import torch

from minillm.analysis.retrieval import NEEDLES, Needle, judge
from minillm.analysis.retrieval.judging import is_over
from minillm.analysis.retrieval.outcomes import answering_attention
from minillm.analysis.retrieval.ranking import Ranking, is_retrieving
from minillm.analysis.retrieval.scoring import copied, filtered_sum

KEY = NEEDLES[0]
CODE = Needle("The door code is 4812 today.", "What is the door code?", "4812")
TEAPOT = Needle("灯塔的钥匙藏在蓝色茶壶下面。", "钥匙在哪里？", "蓝色茶壶下面")


def judged(tokenizer, needle, reply, gate="distinctive"):
    return judge(tokenizer, needle, tokenizer.encode(reply, start_token=False), gate)


def test_a_head_scores_each_position_of_the_answer_once():
    strongest = {
        "copies all, and two tokens again": ([10, 11, 12, 13, 10, 11], 1.0),
        "takes both sevens from one place": ([10, 11, 10, 13, 10, 11], 0.75),
        "looks at the answer one step late": ([0, 10, 11, 12, 13, 10], 0.0),
        "finds the right token outside the answer": ([9, 0, 9, 0, 15, 16], 0.0),
    }
    keys, expected = zip(*strongest.values(), strict=True)
    got = copied([7] * 10 + [7, 8, 7, 9, 5], range(10, 14), [7, 8, 7, 9, 7, 8], torch.tensor(keys).T[:, None])
    assert got.double().mean(-1).tolist() == [list(expected)]


@pytest.mark.parametrize(("values", "total"), [([1.0] * 9 + [-20], 9), ([1.0, 2, -3], 0), ([0.5], 0.5), ([2.0, 2], 4)])
def test_the_filter_drops_low_outliers_and_spares_flat_spans(values, total):
    assert filtered_sum(torch.tensor(values)) == total


def test_trials_that_share_a_needle_do_not_narrow_the_interval():
    values = torch.tensor([[0.9, 0.1], [0.5, 0.6], [0.2, 0.3]]).repeat_interleave(100, 0)[:, None]
    by_needle, by_trial = (
        Ranking(values, clusters).heads[0] for clusters in ([i // 100 for i in range(300)], range(300))
    )
    assert by_needle.high - by_needle.low > 5 * (by_trial.high - by_trial.low)


def test_halves_agree_only_on_heads_that_every_needle_finds():
    values = torch.zeros(2, 4, 8)
    values[:, 0, :6], values[0, 1, :4], values[1, 2, :4] = 1, 0.5, 0.5
    ranking = Ranking(values, [0, 1])
    assert ranking.split_half == pytest.approx(0.6)
    assert ranking.by_kv_head(2).tolist() == [[1, 1], [0.25, 0], [0.25, 0], [0, 0]]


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


@pytest.mark.parametrize(
    ("needle", "reply", "over"),
    [
        (KEY, "\n \n", False),
        (KEY, " under a cracked\n", False),
        (KEY, " under Mr.\n", False),
        (KEY, "Here it is:\n\n", False),
        (KEY, "I know. It is", False),
        (KEY, " under a cracked\nblue teapot behind the coal\nshed.", True),
        (KEY, " Under a cracked blue teapot behind the coal shed and", True),
        (KEY, " under a mat.\n", True),
        (KEY, ' "under a mat." \n', True),
        (KEY, " under a mat\n\n", True),
        (KEY, " under a mat\nQuestion:", True),
        (CODE, " 4812", False),
        (CODE, " 48123.", False),
        (CODE, " 4812 ", True),
        (TEAPOT, "在门下面。\n", True),
    ],
)
def test_a_reply_ends_with_its_answer_and_not_at_a_line_break_in_mid_sentence(needle, reply, over):
    assert is_over(needle, reply, ["\nQuestion:"]) is over


def test_a_mean_of_exactly_the_threshold_is_no_retrieval_head():
    scores = Ranking(torch.full((3, 1, 1), 0.1, dtype=torch.float64), [0, 1, 2]).scores
    assert not is_retrieving(float(scores))
    assert is_retrieving(0.1001)


def test_attention_on_the_answer_is_taken_after_the_opening_words_of_a_reply_that_is_not_primed():
    mass = torch.tensor([[0.0, 0.25], [0.0, 0.25], [1.0, 0.0], [0.5, 0.0], [0.0, 0.0]])[:, None]
    assert answering_attention(mass, 2, is_primed=True).tolist() == [[0.0, 0.25]]
    assert answering_attention(mass, 2, is_primed=False).tolist() == [[0.75, 0.0]]
    assert answering_attention(mass[2:3], 2, is_primed=False).tolist() == [[1.0, 0.0]]
