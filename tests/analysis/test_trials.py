import re
import unicodedata
from collections import Counter, defaultdict
from itertools import islice, pairwise

import pytest

from minillm import MinillmError
from minillm.analysis.options.retrieval import TrialOptions
from minillm.analysis.prose import paragraphs
from minillm.analysis.retrieval import NEEDLE_SETS, NEEDLES, Needle, build_trials
from minillm.analysis.retrieval.grids import lattice, percent
from minillm.analysis.retrieval.judging import PASS_MARK
from minillm.analysis.retrieval.prompts import CHINESE, ENGLISH
from minillm.analysis.retrieval.trials import is_short
from minillm.analysis.words import distinctive_words, recall, words
from minillm.model import common_prefix

KEY = NEEDLES[0]
OPENING, QUESTION, _ = re.split("{context}|{question}", ENGLISH.format)


def trials_of(tokenizer, needle=KEY, max_length=512, **options):
    return build_trials(tokenizer, 8192, TrialOptions(needles=[needle], max_length=max_length, **options)).trials


def around_needle(tokenizer, trial):
    context = tokenizer.decode(trial.prompt_ids).split(OPENING)[1].split(QUESTION)[0]
    return context.split(trial.needle.text)


def answer_of(tokenizer, trial):
    return tokenizer.decode(trial.prompt_ids[trial.span.start : trial.span.stop]).strip()


def write(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def test_the_grids():
    assert [cell[:2] for cell in lattice(4096)] == [(256 * i, 256 * j + 128) for i in range(1, 17) for j in range(i)]
    assert sorted({cell.length for cell in percent(1000)}) == list(range(50, 1001, 50))
    assert [cell.depth for cell in percent(1000)] == [0, 11, 22, 33, 44, 56, 67, 78, 89, 100] * 20


def test_a_longer_lattice_trial_starts_with_a_shorter_ones_haystack(tokenizer):
    by_position = defaultdict(list)
    for trial in trials_of(tokenizer, max_length=1024):
        by_position[trial.span].append(trial)
    assert sorted(map(len, by_position.values())) == list(range(1, 17))
    question = len(tokenizer.encode(f"{QUESTION}{KEY.question}</s>[assistant]\n{KEY.text}"))
    for trials in by_position.values():
        for shorter, longer in pairwise(trials):
            assert common_prefix(shorter.prompt_ids, longer.prompt_ids) >= len(shorter.prompt_ids) - question


def test_the_context_is_the_haystack_and_the_needle_and_nothing_else(tokenizer):
    plan = build_trials(tokenizer, 8192, TrialOptions(needles=[KEY], max_length=512, grid="percent"))
    for trial in plan.trials:
        before, after = around_needle(tokenizer, trial)
        assert answer_of(tokenizer, trial) == KEY.answer
        assert trial.prompt_ids[0] == 0
        assert 0 not in trial.prompt_ids[1:]  # no second start token
        assert plan.haystack_text.startswith((before[:-1] + after).lstrip())
        assert trial.depth == 100 or re.search(r'(^|[.?!]"?) $', before)

        n_before, n_all = (len(tokenizer.encode(text)) - 1 for text in (before[:-1], before[:-1] + after))
        assert abs(n_all - trial.length) <= 1
        assert trial.achieved_depth == pytest.approx(100 * n_before / n_all, abs=200 / n_all)
    assert {trial.achieved_depth for trial in plan.trials if trial.depth in (0, 100)} == {0, 100}


@pytest.mark.parametrize(
    ("needle", "start"),
    [
        (KEY, "The keeper of the Varnholt lighthouse hides the spare key"),
        (Needle("Oddery is where we met.", "Where did we meet?", "Oddery"), "Answer:"),
        (Needle('It was called "Ilvane".', "What was it called?", "Ilvane"), 'It was called "'),
        (Needle("Alfred's kite is red.", "What colour?", "red"), "Alfred's kite is"),
        (Needle("灯塔的钥匙藏在蓝色茶壶下面。", "钥匙在哪里？", "蓝色茶壶下面"), "灯塔的钥匙藏在"),
    ],
)
def test_the_answers_own_tokens_continue_the_reply(tokenizer, needle, start):
    for trial in trials_of(tokenizer, needle, max_length=32):
        assert trial.reply_start == start
        assert answer_of(tokenizer, trial) == needle.answer
        continued = trial.prompt_ids + trial.prompt_ids[trial.span.start : trial.span.stop]
        text = tokenizer.decode(continued)
        assert re.search(rf"{re.escape(start)} ?{needle.answer}$", text)
        assert tokenizer.encode(text, start_token=False) == continued


def test_an_unprimed_prompt_ends_before_the_reply(tokenizer):
    text = tokenizer.decode(trials_of(tokenizer, max_length=32, prime=False)[0].prompt_ids)
    assert text.endswith("key?</s>[assistant]\n" if tokenizer.has_chat_template else "key?\nAnswer:")


@pytest.mark.parametrize(
    ("text", "before_needle"),
    [
        ("river town " * 400, r"(river|town) $"),
        ("山下有河。水很清！" * 100, r"[。！] $"),
        ("山下有河水很清" * 100, r"\w $"),
        ("नदी बहती है। " * 200, r"। $"),
        ('Mr. Lee said "go." ' * 200, r'\." $'),
        ("One </s> two <s> three. " * 200, r"three\. $"),
    ],
    ids=["no sentence ends", "Chinese", "no gaps at all", "Hindi", "titles and quotes", "control tokens"],
)
def test_needles_spread_through_any_text(tokenizer, tmp_path, text, before_needle):
    trials = trials_of(tokenizer, haystack=write(tmp_path / "text", text))
    assert len(trials) == 136
    for trial in trials:
        assert answer_of(tokenizer, trial) == KEY.answer
        assert trial.prompt_ids.count(0) == 1
        assert re.search(before_needle, around_needle(tokenizer, trial)[0]) or trial.achieved_depth == 0
        assert abs(trial.depth - trial.achieved_depth) * trial.length / 100 <= 20


@pytest.mark.parametrize("grid", ["lattice", "percent"])
def test_no_prompt_is_tried_twice(tokenizer, grid, caplog):
    with caplog.at_level("INFO"):
        trials = trials_of(tokenizer, max_length=32, grid=grid)
    assert len({tuple(trial.prompt_ids) for trial in trials}) == len(trials) < 136
    assert "left out" in caplog.text


def test_the_default_length_is_what_fits_and_a_longer_one_is_refused(tokenizer):
    plan = build_trials(tokenizer, 400, TrialOptions())
    assert 380 < max(len(trial.prompt_ids) for trial in plan.trials) + 50 <= 400
    with pytest.raises(MinillmError, match=f"at most {plan.max_length}, not"):
        build_trials(tokenizer, 400, TrialOptions(max_length=plan.max_length + 1))


@pytest.mark.parametrize(
    ("limit", "options", "cause"),
    [
        (100, {}, "no room for a haystack"),
        (8192, {"max_length": 0}, "at least 32"),
        (8192, {"grid": "square"}, "choose from lattice, percent"),
        (8192, {"max_tokens": 3}, "raise `max_tokens`"),
        (8192, {"needles": []}, "one or more"),
        (10**9, {"max_length": 10**8}, "the limit is 400,000,000"),
    ],
)
def test_impossible_settings_are_refused(tokenizer, limit, options, cause):
    with pytest.raises(MinillmError, match=cause):
        build_trials(tokenizer, limit, TrialOptions(**options))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has 0 tokens, and 512 are needed"),
        (b"Too short. " * 10, "and 512 are needed"),
        (b"It is under a cracked blue\r\nteapot behind the coal shed. " * 100, "already holds the answer"),
        ("Café. ".encode("cp1252") * 500, "UTF-8"),
    ],
    ids=["empty", "short", "holds the answer", "Windows-1252"],
)
def test_an_unusable_haystack_is_refused(tokenizer, tmp_path, content, cause):
    (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(MinillmError, match=f"book.txt.*{cause}"):
        trials_of(tokenizer, haystack=tmp_path / "book.txt")


def test_a_folder_is_read_in_order_and_only_as_far_as_needed(tokenizer, tmp_path):
    with pytest.raises(MinillmError, match=r"no \.txt file"):
        trials_of(tokenizer, haystack=tmp_path)
    write(tmp_path / "b.TXT", "Second. " * 5000)
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfFirst  \r\nfile.")
    for unread in ("c.txt", "._a.txt", "a.png"):
        (tmp_path / unread).write_bytes(b"\xff\x00")
    plan = build_trials(tokenizer, 8192, TrialOptions(needles=[KEY], haystack=tmp_path, max_length=32))
    assert plan.haystack_text.startswith("First\nfile.\n\nSecond. Second.")


def test_generated_prose_is_seeded_and_never_repeats_a_sentence_or_gives_an_answer_away():
    text = " ".join(islice(paragraphs(1), 2100))
    assert len(words(text)) > 128 * 1024
    sentences = re.split(r'(?<=[.?!])"?\s+(?=["A-Z])', text)
    assert len(set(sentences)) == len(sentences)
    assert not set("{|}") & set(text)
    vocabulary = " ".join(set(words(text)))
    for needle in NEEDLES + NEEDLE_SETS["held-out"] + NEEDLE_SETS["indirect"]:
        # A date must name a month, but no reply can pass on the haystack's words alone.
        assert recall(distinctive_words(needle.answer, needle.question), vocabulary) <= PASS_MARK
    assert text.startswith(next(paragraphs(1)))
    assert not text.startswith(next(paragraphs(2)))


def test_generated_prose_leaves_out_a_users_answer(tokenizer):
    assert "crowd" in build_trials(tokenizer, 8192, TrialOptions(needles=[KEY], max_length=1500)).haystack_text
    needle = Needle("We met a crowd.", "What did we meet?", "crowd")
    assert "crowd" not in build_trials(tokenizer, 8192, TrialOptions(needles=[needle], max_length=1500)).haystack_text


def test_the_focus_is_from_question_to_needle_and_the_null_question_fits_in(tokenizer):
    ending = "</s>[assistant]\n" if tokenizer.has_chat_template else "\nAnswer:"
    for trial in trials_of(tokenizer, max_length=64):
        query, needle = (tokenizer.decode(trial.prompt_ids[span.start : span.stop]) for span in trial.focus)
        assert (query, needle.strip()) == (f"Question: {KEY.question}{ending}", KEY.text)
        assert tokenizer.decode(trial.null_question) == f"Question: N/A{ending}"


def test_indirect_needles_share_no_word_with_their_questions():
    for needle in NEEDLE_SETS["indirect"]:
        assert not set(words(needle.text)) & set(words(needle.question))


def test_chinese_needles_get_a_chinese_haystack_and_prompt(tokenizer):
    plan = build_trials(tokenizer, 8192, TrialOptions(needles="chinese", max_length=2000, lengths=2))
    opening = CHINESE.format.partition("{")[0]
    for trial in plan.trials:
        text = tokenizer.decode(trial.prompt_ids).split(opening)[1].split(trial.needle.question)[0]
        assert answer_of(tokenizer, trial) == trial.needle.answer
        assert not re.search("[a-z ]", text)
    sentences = "".join(islice(paragraphs(0, "zh"), 2000)).split("。")
    assert len(set(sentences)) == len(sentences) > 8000


def test_a_needle_never_parts_a_letter_from_its_marks(tokenizer, tmp_path):
    for trial in trials_of(tokenizer, haystack=write(tmp_path / "text", "ที่นี่มีน้ำ" * 200)):
        after = around_needle(tokenizer, trial)[1].lstrip()
        assert unicodedata.category(after[0]) != "Mn"


def test_the_built_in_sets_are_large_and_share_no_needle():
    assert min(map(len, NEEDLE_SETS.values())) >= 24
    answers = [needle.answer for needles in NEEDLE_SETS.values() for needle in needles]
    assert len(set(answers)) == len(answers)


@pytest.mark.parametrize("grid", ["lattice", "percent"])
def test_the_needles_take_turns_so_that_no_depth_is_tied_to_one(tokenizer, grid):
    plan = build_trials(tokenizer, 8192, TrialOptions(max_length=2048, grid=grid))
    assert {trial.needle for trial in plan.trials} == set(NEEDLES)
    assert set(Counter((trial.length, trial.depth) for trial in plan.trials).values()) == {3}
    for needle in NEEDLES:
        own = [trial for trial in plan.trials if trial.needle == needle]
        assert len({trial.depth for trial in own}) >= 4
        assert min(trial.depth / 100 * trial.length for trial in own) < 0.6 * plan.max_length
    for quarter in range(4):
        assert len({trial.needle for trial in plan.trials if trial.depth // 25 == quarter}) >= 12


def test_taking_turns_costs_no_more_text_than_three_needles_do(tokenizer):
    def unshared_tokens(needles):
        plan = build_trials(tokenizer, 8192, TrialOptions(needles=needles, max_length=2048))
        prompts = sorted(trial.prompt_ids for trial in plan.trials if not is_short(trial.length, 2048))
        return sum(map(len, prompts)) - sum(common_prefix(*pair) for pair in pairwise(prompts))

    assert unshared_tokens(None) < 1.1 * unshared_tokens(NEEDLES[:3])


def test_the_seed_decides_which_needles_go_where(tokenizer):
    def places(seed):
        plan = build_trials(tokenizer, 8192, TrialOptions(max_length=256, lengths=2, seed=seed))
        assert plan.needles == tuple(dict.fromkeys(trial.needle for trial in plan.trials))
        return [(trial.needle, trial.depth) for trial in plan.trials]

    assert len(places(0)) == 9
    assert places(0) == places(0) != places(1)


def test_all_of_a_users_needles_are_tried_and_per_cell_can_try_each_everywhere(tokenizer):
    small = {"needles": NEEDLES[:11], "max_length": 256, "lengths": 2}
    plan = build_trials(tokenizer, 8192, TrialOptions(**small))
    assert {trial.needle for trial in plan.trials} == set(NEEDLES[:11])
    assert len(plan.trials) == 3 * 6
    crossed = build_trials(tokenizer, 8192, TrialOptions(**small, per_cell=100))
    assert Counter(trial.needle for trial in crossed.trials) == dict.fromkeys(NEEDLES[:11], 3)


BOOK = 'Use JSON, as in {"a": 1}.\n<book>{context}</book>\nFrom the book: {question}\nA:'


@pytest.mark.parametrize("given", ["text", "typed in a shell", "a file from Windows"])
def test_a_users_own_format_is_the_prompt(tokenizer, tmp_path, given):
    (tmp_path / "format.txt").write_bytes(b"\xef\xbb\xbf" + f"{BOOK}\n".replace("\n", "\r\n").encode())
    forms = {"text": BOOK, "typed in a shell": BOOK.replace("\n", "\\n")}
    options = {"prompt_format": forms.get(given, str(tmp_path / "format.txt")), "chat": False}
    plan = build_trials(tokenizer, 8192, TrialOptions(needles=[KEY], max_length=64, lengths=2, **options))
    assert plan.describe()["prompt_format"] == BOOK
    for trial in plan.trials:
        opening, _, closing = re.split("</?book>", tokenizer.decode(trial.prompt_ids))
        assert opening == '<s>Use JSON, as in {"a": 1}.\n'
        assert closing == f"\nFrom the book: {KEY.question}\nA: {trial.reply_start}"
        assert answer_of(tokenizer, trial) == KEY.answer
        queries = trial.focus.queries
        assert tokenizer.decode(trial.prompt_ids[queries.start : queries.stop]) == f"From the book: {KEY.question}\nA:"
        assert tokenizer.decode(trial.null_question) == "From the book: N/A\nA:"


def test_a_format_and_a_system_message_go_into_the_chat_template(tokenizer):
    options = {"prompt_format": "{question}\n{context}\n{question}", "system": "Be brief.", "prime": False}
    (trial,) = trials_of(tokenizer, max_length=32, lengths=1, **options)
    text = tokenizer.decode(trial.prompt_ids)
    if tokenizer.has_chat_template:
        assert text.startswith(f"<s>[system]\nBe brief.</s>[user]\n{KEY.question}\n")
        assert text.endswith(f"\n{KEY.question}</s>[assistant]\n")
    else:
        assert text.startswith(f"<s>Be brief.\n\n{KEY.question}\n")
        assert text.endswith(f"\n{KEY.question}\nAnswer:")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{haystack} {question}", "must hold {context} once"),
        ("{context} {context} {question}", "must hold {context} once"),
        ("{context}", "{question} at least once"),
        ("{context} {question}</s>", "holds control tokens"),
        ("absent.txt", "neither a file nor a text"),
        ("Read this. " * 50, "must hold {context} once"),
    ],
)
def test_an_unusable_format_is_refused(tokenizer, text, cause):
    with pytest.raises(MinillmError, match=cause):
        trials_of(tokenizer, prompt_format=text)
