"""Every public call shows, explains, converts and checks its keywords, which the command line shares."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer

import minillm
from minillm import MinillmError
from minillm.analysis import position, retrieval, rollout, rome, tracing
from minillm.analysis.facts import Fact
from minillm.analysis.keywords import declared
from minillm.analysis.options.editing import EditOptions
from minillm.analysis.options.position import StudyOptions
from minillm.analysis.options.retrieval import TrialOptions
from minillm.analysis.options.tracing import TraceFactsArguments, TraceOptions
from minillm.analysis.verify import verify
from minillm.cli.app import app
from minillm.cli.output import with_flag_names

CALLS = [
    *(retrieval.detect, retrieval.detect_labelled, retrieval.ablate),
    *(rollout.attend, rollout.explain, rollout.explain_questions),
    *(tracing.trace, tracing.trace_facts, rome.edit, rome.edit_facts, rome.make_edit),
    *(position.study, position.answer, position.rank, position.write_training_data, verify),
]


@pytest.fixture(scope="module")
def loaded(talker):
    return minillm.load(talker)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_a_call_shows_and_explains_every_keyword(call):
    parameters = inspect.signature(call).parameters
    assert not any(each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters.values())
    assert "options" not in parameters
    assert "progress" in parameters
    for name in parameters.keys() - {"model", "tokenizer"}:
        assert f"\n    {name}: " in call.__doc__


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (retrieval.ablate, "model tokenizer heads"),
        (retrieval.compare, "first second"),
        (tracing.trace, "model tokenizer prompt subject target"),
        (rome.edit, "model tokenizer prompt subject target"),
        (position.answer, "model tokenizer question documents method"),
        (position.rank, "model tokenizer question documents by"),
        (position.write_training_data, "tokenizer questions folder"),
        (verify, "name dtype device"),
    ],
)
def test_positional_arguments(call, names):
    parameters = inspect.signature(call).parameters.values()
    assert [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD] == names.split()


@pytest.mark.cpu_only
def test_mypy_knows_the_keywords(tmp_path):
    (tmp_path / "use.py").write_text(
        "import minillm\n"
        "from minillm.analysis import retrieval, tracing\n"
        "model, tokenizer = minillm.load('name')\n"
        "retrieval.ablate(model, tokenizer, heads=[(18, 7)], max_length=64).to_frame()\n"
        "tracing.trace(model, tokenizer, 'a b', subject='a', kinds=['mlp']).effects\n"
        "retrieval.detect(model, tokenizer, max_lenght=64)\n"
        "tracing.trace(model, tokenizer, 'a b', 'a', samples='3')\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "use.py"]
    found = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    misspelt, mistyped = (line for line in found.stdout.splitlines() if ": error: " in line)
    assert 'use.py:6: error: Unexpected keyword argument "max_lenght"' in misspelt
    assert 'use.py:7: error: Argument "samples"' in mistyped


@pytest.mark.parametrize("arguments", [["--help"], ["detect", "--help"]])
def test_help_imports_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "minillm", *arguments]
    found = subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ | {"NO_COLOR": "1"})
    assert "Usage" in found.stdout
    assert not [line for line in found.stderr.splitlines() if line.endswith(" torch")]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_lenght": 64}, "no keyword 'max_lenght': did you mean `max_length`?"),
        ({"xyz": 1}, "no keyword 'xyz': choose from model, tokenizer, needles"),
        ({"max_tokens": 10.5}, "`max_tokens` must be a whole number, not 10.5"),
        ({"max_tokens": True}, "`max_tokens` must be a whole number, not True"),
        ({"max_tokens": float("inf")}, "`max_tokens` must be a whole number"),
        ({"max_tokens": 0}, "`max_tokens` must be at least 1"),
        ({"lengths": 129}, "`lengths` must be from 1 to 128"),
        ({"prime": "no"}, "`prime` must be True or False"),
        ({"grid": ["lattice"]}, "no `grid` ['lattice']: choose from lattice, percent"),
        ({"scores": [1]}, "`scores` must be a list in which each item is text"),
        ({"needles": [("a", "b", "c")]}, "each item is a Needle"),
        ({"sweep": "folder"}, "`sweep` must come from"),
        ({"progress": "yes"}, "`progress` must be True or False or a callable"),
    ],
)
def test_a_wrong_keyword_is_named(loaded, keywords, message):
    with pytest.raises(MinillmError) as error:
        retrieval.detect(*loaded, **keywords)
    assert message in str(error.value)


def test_missing_and_swapped_arguments(loaded):
    with pytest.raises(MinillmError, match="missing a required argument: 'subject'"):
        tracing.trace(*loaded, "a b")
    with pytest.raises(MinillmError, match="first takes the model and the tokenizer"):
        retrieval.detect(*reversed(loaded))


@pytest.mark.parametrize("form", [list, tuple, iter, np.array, torch.tensor])
def test_a_list_comes_in_any_form(form):
    lengths = StudyOptions(lengths=form([100, 200])).lengths
    assert lengths == [100, 200]
    assert {type(each) for each in lengths} == {int}


@pytest.mark.parametrize("number", [10, 10.0, np.int64(10), torch.tensor(10)])
def test_a_whole_number_comes_in_any_form(number):
    assert repr(TrialOptions(max_tokens=number).max_tokens) == "10"
    assert repr(EditOptions(layer=number).layer) == "10"


def test_one_item_stands_for_a_list_of_it():
    fact = Fact.of("{} is", "Ada", "here")
    assert TraceOptions(kinds="mlp").kinds == ["mlp"]
    assert StudyOptions(lengths=100).lengths == [100]
    assert TraceFactsArguments(fact).facts == [fact]
    assert TraceFactsArguments("facts.csv").facts == "facts.csv"


def test_the_kinds_on_offer_are_those_that_a_trace_has():
    assert list(declared(TraceOptions)["kinds"].about.choices) == list(tracing.KINDS)


@pytest.mark.parametrize(
    "heads",
    [
        lambda: [(3, 1), (0, 2)],
        lambda: ["3-1", "0-2"],
        lambda: np.array([[3, 1], [0, 2]]),
        lambda: torch.tensor([[3, 1], [0, 2]]),
        lambda: zip(torch.tensor([3, 0]), np.array([1, 2]), strict=True),
        lambda: {(0, 2): 0.1, (3, 1): 0.5},
        lambda: torch.zeros(4, 6).index_put_((torch.tensor([3, 0]), torch.tensor([1, 2])), torch.tensor([0.5, 0.1])),
    ],
)
def test_heads_come_in_any_form(loaded, heads):
    assert rollout.attend(*loaded, "Hi", max_tokens=2, heads=heads()).retrieval_heads == [(3, 1), (0, 2)]


def test_one_head_needs_no_list():
    assert retrieval.head_scores((3, 1)).top() == retrieval.head_scores("3-1").top() == [(3, 1)]


@pytest.mark.parametrize("heads", [[], 3, [(1, 2, 3)], [(1.5, 2)], [(1, 2), (1, 2)], [(-1, 0)], ["best"]])
def test_other_heads_are_refused(heads):
    with pytest.raises(MinillmError, match="`heads` must be"):
        retrieval.head_scores(heads)


def test_every_call_checks_its_heads_against_the_model(loaded):
    for call, arguments in [
        (retrieval.ablate, ()),
        (rollout.attend, ("Hi",)),
        (position.rank, ("Who?", ["Ada."])),
        (position.answer, ("Who?", ["Ada."])),
    ]:
        with pytest.raises(MinillmError, match="no head 18-7"):
            call(*loaded, *arguments, heads=[(18, 7)])


def test_listed_heads_are_all_masked(planted):
    trials = {"needles": planted / "needles.jsonl", "haystack": planted / "haystack.txt", "max_length": 32}
    ablation = retrieval.ablate(*minillm.load(planted), [(1, 2)], **trials, lengths=1, controls=1)
    assert [each.heads for each in ablation.conditions if each.kind == "top"] == [[(1, 2)]]


@pytest.mark.parametrize(
    ("name", "python", "shell"),
    [
        ("detect", 'raise `max_tokens`, or use `dtype="float32"`', "raise --max-tokens, or use --dtype float32"),
        ("detect", "`prime=False` in another `folder`", "--no-prime in another --out"),
        ("detect", "`top` and `git lfs pull`", "`top` and `git lfs pull`"),
        ("trace", '`kinds=["mlp", "attn"]`', "--kind mlp --kind attn"),
        ("attend", "`every_row=True`", "--save-maps"),
    ],
)
def test_keywords_become_the_running_commands_flags(name, python, shell):
    assert with_flag_names(MinillmError(python), typer.main.get_command(app).commands[name]) == shell


def test_a_command_names_the_flag(command):
    assert command("attend", "--max-tokens", 513) == "error: --max-tokens must be from 1 to 512, not 513"


def test_the_analyses_are_listed():
    assert {"position", "retrieval", "rollout", "rome", "tracing", "verify"} <= set(dir(minillm.analysis))
