import numpy as np
import pytest
import torch

import minillm
from minillm import MinillmError, Sampling, hooks
from minillm.analysis.retrieval import HeadScores, Needle, ablate, compare, detect, head_scores, quick_heads
from minillm.analysis.retrieval.ablation import mean_outputs
from minillm.analysis.retrieval.judging import reply_options
from minillm.analysis.sweep import Sweep
from tests.analysis.planted import COPY_HEAD

OTHER = Needle("the sign is %JXV52.", "what is the sign?", "JXV52")


@pytest.fixture(scope="module")
def found(planted):
    model, tokenizer = minillm.load(planted)
    options = {"haystack": planted / "haystack.txt", "max_length": 64, "lengths": 2}
    return model, tokenizer, detect(model, tokenizer, needles=planted / "needles.jsonl", **options), options


@pytest.mark.parametrize("scope", ["decode", "all"])
@pytest.mark.parametrize("mode", ["uniform", "zero", "mean"])
def test_masking_the_planted_head_breaks_retrieval_and_masking_others_does_not(found, mode, scope):
    model, tokenizer, detection, options = found
    # The head of layer 0 that feeds it would break retrieval too, so it counts as a retrieval head here.
    scores = HeadScores({COPY_HEAD: 1.0}, frozenset([(0, 1)]), needles=head_scores(detection).needles)
    ablation = ablate(model, tokenizer, scores, needles=[OTHER], top=1, controls=6, mode=mode, scope=scope, **options)
    assert ablation.summary()["recall"] == {"none": 100, "top": 0, "random": 100}
    drawn = {head for each in ablation.conditions if each.kind == "random" for head in each.heads}
    assert len(drawn) > 1
    assert not drawn & {COPY_HEAD, (0, 1)}


@pytest.mark.parametrize("mode", ["uniform", "zero", "mean"])
def test_conditions_that_share_a_prefill_equal_runs_of_their_own(talker, mode):
    model, tokenizer = minillm.load(talker)
    scores = HeadScores({(layer, layer + 1): 4.0 - layer for layer in range(4)}, frozenset())
    ablation = ablate(model, tokenizer, scores, needles=[OTHER], top=3, mode=mode, max_length=32, lengths=1)
    assert ablation.counts == [1, 2, 3]
    means = mean_outputs(model, tokenizer, ablation.plan, minillm.analysis.retrieval.NEEDLES, "decode")
    (stop,) = reply_options(model, tokenizer, [OTHER])["stop"]
    options = {"max_tokens": 50, "sampling": Sampling.greedy(), "stop": stop}
    for condition, (verdict,) in zip(ablation.conditions, ablation.verdicts, strict=True):
        mask = hooks.mask_heads(condition.heads, mode, "decode", means if mode == "mean" else None)
        assert (
            minillm.generate(model, ablation.plan.trials[0].prompt_ids, hooks=[mask], **options).tokens
            == verdict.reply_ids
        )
    assert len({verdict.reply for (verdict,) in ablation.verdicts}) > 4


def test_what_would_prove_nothing_is_refused(found, planted, talker):
    model, tokenizer, detection, options = found
    with pytest.raises(MinillmError, match="ablate with other needles"):
        ablate(model, tokenizer, detection, needles=planted / "needles.jsonl", top=1, **options)
    with pytest.raises(MinillmError, match="for 2 layers of 4 heads, and this model has 4 of 6"):
        ablate(*minillm.load(talker), detection, needles=[OTHER], **options)
    with pytest.raises(MinillmError, match="only 1 heads score above 0"):
        ablate(model, tokenizer, HeadScores({(0, 0): 1}, frozenset()), needles=[OTHER], top=2, **options)


def test_a_comparison_pairs_heads_only_where_shapes_agree():
    def scores(table):
        table = torch.tensor(table)
        return HeadScores({(i, j): float(table[i, j]) for i, j in table.nonzero().tolist()}, frozenset(), table.shape)

    def figures(found):
        return found.pearson, found.spearman, found.overlap, found.shared, found.by_depth

    first = scores([[0, 0.1], [0.9, 0.2]])
    squared = compare(first, scores([[0, 0.01], [0.81, 0.04]]), top=2)
    assert figures(squared) == (
        pytest.approx(np.corrcoef([0, 1, 9, 2], [0, 1, 81, 4])[0, 1]),
        pytest.approx(1),
        1,
        [(1, 0), (1, 1)],
        pytest.approx(1),
    )
    assert compare(first, scores([[0.9, 0], [0.2, 0]]), top=2).overlap == 0.5
    assert figures(compare(first, scores([[1.0], [1], [0], [0]]))) == (None, None, None, [], pytest.approx(-1))


@pytest.mark.parametrize("text", ["{}", "[1]", '{"a": [1]}', '{"1-2": []}', '[["1-2", NaN]]', "7", '{"1-2": [1'])
def test_a_file_of_something_else_is_refused(tmp_path, text):
    (tmp_path / "heads.json").write_text(text)
    with pytest.raises(MinillmError, match=r"heads\.json"):
        head_scores(tmp_path / "heads.json")


def test_a_missing_file_is_named_as_such(tmp_path):
    with pytest.raises(MinillmError, match="cannot read"):
        head_scores(tmp_path / "absent")


def test_heads_are_found_once_for_a_model_and_again_when_it_changes(talker):
    model, tokenizer = minillm.load(talker)
    first = quick_heads(model, tokenizer, Sweep())
    stages = []
    assert quick_heads(model, tokenizer, Sweep(lambda *call: stages.append(call))) == first
    assert not stages
    with torch.no_grad():
        model.layers[0].attn.qkv.weight.mul_(2)
    assert quick_heads(model, tokenizer, Sweep()).scores != first.scores
