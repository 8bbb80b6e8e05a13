"""What an edit does besides its fact, and the measures that say so."""

import json

import numpy as np
import pytest
import torch

import minillm
from minillm import MinillmError
from minillm.analysis import rome
from minillm.analysis.facts import Fact, Neighbour
from minillm.analysis.rome.evaluation import averaged, score
from minillm.analysis.rome.probes import Probe, Reading, probes_of, read
from minillm.analysis.rome.subjects import N_SUBJECTS, SubjectFinder
from minillm.analysis.statistics import bootstrap
from tests.tiny import reference_model

FACT = "So {}", "Ada(", "x"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def loaded(editable):
    return minillm.load(editable)


@pytest.fixture(scope="module")
def editing(loaded):
    return rome.edit(*loaded, *FACT)


def reading(margin=None, likeliest=(1,), holds_target=False):
    return Reading(0.5, False, margin, list(likeliest), "", False, holds_target)


def test_a_bare_fact_shows_that_subjects_which_end_alike_move_with_it(editing):
    before, after = ({name: x.mean for name, x in means.items()} for means in editing.means.values())
    assert after["near_probability"] > 10 * before["near_probability"]
    assert after["near_probability"] > 10 * after["unrelated_probability"]
    near = [(probe.fact, new) for probe, _, new in editing.readings() if probe.kind == "near"]
    assert all(fact.prompt.startswith("So ") and fact.subject.endswith("a(") for fact, _ in near)
    assert after["near_leak"] == 100 * sum(new.holds_target for _, new in near) / N_SUBJECTS > before["near_leak"]


def test_each_prompts_probabilities_equal_transformers(editing, loaded, editable):
    reference, tokenizer = reference_model(editable), loaded[1]
    rows = list(editing.tables()["prompts.jsonl"])
    assert [row["kind"] for row in rows] == ["fact", *["near"] * N_SUBJECTS, *["unrelated"] * N_SUBJECTS]

    def probability(prompt):
        ids = tokenizer.encode(prompt + ("x" if prompt.endswith("(") else " x"))
        logits = reference(torch.tensor([ids[:-1]])).logits[0]
        places = range(len(prompt), len(ids))
        return logits.softmax(-1)[[place - 1 for place in places], ids[len(prompt) :]].prod().item()

    ascii_rows = [row for row in rows if row["prompt"].isascii()]
    for when in ("before", "after"):
        expected = [probability(row["prompt"]) for row in ascii_rows]
        assert [row[f"probability_{when}"] for row in ascii_rows] == pytest.approx(expected, rel=1e-3)
        ((layer, left, right),) = editing.edit.updates
        reference.model.layers[layer].mlp.down_proj.weight.data += left @ right


def test_without_an_original_there_is_a_probability_and_no_margin(editing):
    after = editing.summary()["after"]
    assert after["target_probability"] == pytest.approx(100 * editing.readings()[0][2].probability)
    assert not [name for name in after if "margin" in name]
    assert "less the original" not in editing._repr_html_()


def test_one_fact_takes_an_original_paraphrases_and_neighbours(loaded):
    neighbours = ["So Jo [", Neighbour("So Bo [", "z")]
    got = rome.edit(*loaded, *FACT, original="q", paraphrases="Oh, {}", neighbours=neighbours)
    given = [(probe.kind, probe.fact.prompt, probe.fact.original) for probe in got.probes[0][1:4]]
    assert given == [("paraphrase", "Oh, Ada(", "q"), ("neighbour", "So Jo [", "q"), ("neighbour", "So Bo [", "z")]
    assert got.means["after"]["paraphrase"].mean == 100
    assert {"neighbourhood_margin", "locality", "near_leak", "score"} < set(got.means["after"])


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"paraphrases": [" "]}, "`paraphrases` has an empty prompt"),
        ({"neighbours": [""]}, "`neighbours` has an empty prompt"),
        ({"neighbours": [("So Bo", "z")]}, "text or a Neighbour"),
        ({"original": " "}, "`original` is empty"),
        ({"neighbours": ["a" * 300]}, "limit is 256"),
    ],
)
def test_bad_prompts_are_refused_before_any_pass(loaded, passes, more, cause):
    with pytest.raises(MinillmError, match=cause):
        rome.edit(*loaded, *FACT, **more)
    assert not passes


def test_a_fact_at_the_limit_is_not_refused_for_the_words_that_are_put_before_it(loaded):
    assert rome.make_edit(*loaded, "a" * 250 + " {}", "Ada(", "x", steps=2).updates


def test_neighbours_are_scored_by_their_own_answers_and_by_what_changed():
    answers = ["tall", "short", "x", None]
    fact = Fact.of(*FACT, neighbours=tuple(Neighbour("Bo is", answer) for answer in answers))
    before = [reading(), reading(-0.4, [1, 2]), reading(-0.1), reading(), reading()]
    after = [reading(), reading(-0.4, [1, 3]), reading(0.2, [5]), reading(), reading(holds_target=True)]
    scores = score(probes_of(fact), after, before)
    assert scores.neighbourhood == pytest.approx(100 / 3)  # The one whose own answer is the target does not count.
    assert scores.neighbourhood_margin == pytest.approx(10)
    assert scores.locality == 100 * (0.5 + 0 + 1 + 1) / 4
    assert score(probes_of(fact), before, before).locality == 100


@pytest.mark.parametrize(
    ("written", "target", "is_match"),
    [("BFZ;K", "BFZ", True), ("BFZK7", "BFZ", False), ("18,250", "18", False), ("+K", "+", True)],
)
def test_a_target_that_only_starts_a_longer_word_is_no_match(planted, written, target, is_match):
    (got,) = read(*minillm.load(planted), [Probe("fact", Fact.of(f"a ({written} or (", "or", target))])
    assert got.is_greedy
    assert got.starts_with_target == got.holds_target == is_match


@pytest.mark.parametrize(
    ("subject", "ending"),
    [("Marie Curie", " Curie"), ("Oslo", "lo"), ("I", ""), ("埃菲尔塔", "尔塔"), ("กรุงเทพ", "เทพ")],
)
def test_other_subjects_are_found_in_any_script(loaded, subject, ending):
    finder = SubjectFinder(*loaded, start=256, seed=0)
    fact = Fact.of("{} is in", subject, "Rome")
    near, unrelated = finder.others(fact)
    assert len({subject, *near, *unrelated}) == 1 + 2 * N_SUBJECTS
    assert all(each.endswith(ending) and len(each) > len(ending) for each in near)
    edited = {near[0], unrelated[0]}
    assert all(map(edited.isdisjoint, finder.others(fact, edited)))


def test_the_scores_interval_is_as_wide_as_that_of_a_mean():
    """Where the three measures are equal, their harmonic mean is each of them."""
    values = [20.0, 50.0, 55.0, 60.0, 95.0, 40.0]
    facts = [dict.fromkeys(("efficacy", "paraphrase", "neighbourhood"), value) for value in values]
    np.testing.assert_allclose(averaged(facts, seed=0)["score"], bootstrap(values))


def test_the_command_takes_the_flags_and_keeps_their_commas(command, editable, tmp_path, capsys):
    flags = ["--prompt", "So {}", "--subject", "Ada(", "--target", "x", "--paraphrase", "Oh, {}", "--out", "out"]
    assert command("edit", "--model", editable, *flags, "--neighbour", "So, Bo [", "--neighbor", "<b>\x1b[") == 0
    rows = list(map(json.loads, (tmp_path / "out/prompts.jsonl").read_text().splitlines()))
    assert [row["prompt"] for row in rows[1:4]] == ["Oh, Ada(", "So, Bo [", "<b>\x1b["]
    printed = capsys.readouterr().out
    assert "of 8 near and" in printed
    assert "\x1b" not in printed
    assert "<b>\x1b" not in (tmp_path / "out/report.html").read_text()
    assert "--neighbour is for one fact" in command("edit", "--facts", "facts.csv", "--neighbour", "Bo is")


@pytest.mark.parametrize(
    ("out", "saved", "cause"),
    [
        ("x", "x", "would not be empty"),
        ("x/results", "./x", "would not be empty"),
        ("link", "empty", "would not be empty"),
        (None, "results", "would not be empty"),
        ("x", "cache", "cached statistics"),
        ("x", "x/report.html", "use the name"),
        ("x", "x/.trials/model", "use the name"),
        ("x", "file/model", "not a folder"),
    ],
)
def test_a_checkpoint_that_could_not_be_saved_is_refused_before_the_work(
    command, editable, tmp_path, monkeypatch, passes, out, saved, cause
):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    (tmp_path / "file").touch()
    monkeypatch.setenv("MINILLM_CACHE", "cache")
    assert cause in command("edit", "--model", editable, "--save-model", saved, *(["--out", out] if out else []))
    assert not passes
    assert {path.name for path in tmp_path.rglob("*")} == {"empty", "link", "file"}


def test_a_checkpoint_may_go_inside_the_results(command, editable, tmp_path):
    flags = ["--prompt", "So {}", "--subject", "Ada(", "--target", "x", "--out", "x", "--save-model", "x/model"]
    assert command("edit", "--model", editable, *flags) == 0
    assert (tmp_path / "x/model/config.json").is_file()


@pytest.mark.hub
def test_pierre_curie_is_seen_to_move_with_marie_curie():
    editing = rome.edit(*minillm.load(SMOL), "{} was born in", "Marie Curie", "Lisbon", corpus_tokens=4000)
    moved = [probe.fact.subject for probe, old, new in editing.readings() if new.holds_target and not old.holds_target]
    assert {"Marie Curie", "Pierre Curie"} < set(moved)
    assert editing.means["after"]["near_leak"].mean > editing.means["after"]["unrelated_leak"].mean
