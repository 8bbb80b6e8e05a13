import copy
import gc
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn

from minillm import MinillmError, Sampling, load, load_model, load_tokenizer, save
from minillm.checkpoint import fingerprint
from tests.checkpoint.tuning import IDS, assert_same_logits, train, tuned
from tests.text.samples import TEXTS, user
from tests.tiny import FAMILIES, reference_model, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture
def theirs(folder):
    return reference_model(folder)


@pytest.fixture
def their_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def digest(model, **options):
    return fingerprint(load_model(model, device="cpu", **options))


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_the_model_of_its_folder_and_saves_as_one(family, original, tmp_path, caplog):
    folder = original(family)
    theirs = reference_model(folder)
    model, tokenizer = load(theirs, device="cpu", tokenizer=transformers.AutoTokenizer.from_pretrained(folder))
    assert not [record for record in caplog.records if record.name.startswith("minillm")]
    assert fingerprint(model) == digest(folder)
    assert_same_logits(model, theirs)
    save(model, tmp_path)
    assert digest(tmp_path) == fingerprint(model)
    assert_same_logits(model, reference_model(tmp_path))
    assert load_tokenizer(tmp_path).chat([user("Hi")]).ids == tokenizer.chat([user("Hi")]).ids


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_neither_model_feels_a_change_of_the_other(family, original):
    theirs = reference_model(original(family)).train().requires_grad_(True)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(original(family))
    their_tokenizer.backend_tokenizer.enable_truncation(4)

    def state():
        tensors = {name: (x.tolist(), x.requires_grad, x.data_ptr()) for name, x in theirs.named_parameters()}
        settings = theirs.config.to_dict(), theirs.generation_config.to_dict(), theirs.training
        tokenizer = their_tokenizer.backend_tokenizer.to_str(), repr(their_tokenizer)
        return copy.deepcopy((tensors, settings, tokenizer, torch.get_rng_state().tolist()))

    before = state()
    model, tokenizer = load(theirs, device="cpu", tokenizer=their_tokenizer, rope_scaling=None)
    assert len(tokenizer.encode("more than four")) == 14
    for parameter in model.parameters():
        parameter.zero_()
    model.generation_defaults["eos_token_id"] = 3
    assert state() == before

    model = load_model(theirs, device="cpu")
    train(theirs)
    assert fingerprint(model) == digest(original(family)) != digest(theirs)
    still_alive = weakref.ref(next(theirs.parameters()))
    theirs = None
    gc.collect()
    assert still_alive() is None


def test_each_step_of_a_training_loop(theirs, folder):
    optimizer = torch.optim.SGD(theirs.requires_grad_(True).parameters(), lr=0.1)
    tokenizer = load_tokenizer(folder)
    digests = set()
    for _ in range(2):
        loss = theirs(IDS, labels=IDS).loss
        with torch.autocast("cpu"), torch.inference_mode():
            model, same = load(theirs, device="cpu", tokenizer=tokenizer)
        assert same is tokenizer
        assert_same_logits(model, theirs)
        digests.add(fingerprint(model))
        loss.backward()
        optimizer.step()
    assert len(digests) == 2


def test_a_checkpoint_of_pickles_by_way_of_transformers(theirs, folder):
    expected = digest(folder)
    torch.save(theirs.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert fingerprint(load(reference_model(folder), device="cpu", tokenizer=folder)[0]) == expected


def test_dtype_and_rope_scaling(theirs, folder):
    assert digest(theirs, rope_scaling="linear:2") == digest(folder, rope_scaling="linear:2")
    assert digest(theirs.bfloat16()) == digest(folder, dtype="bfloat16")


def test_a_peft_model_on_the_default_device(folder):
    """On a machine with a card, the copy lies there and the original on the CPU, and then the other way round."""
    theirs = tuned(folder, use_dora=True)
    expected = digest(theirs)
    copied = load_model(theirs)
    assert fingerprint(copied) == expected
    assert digest(theirs.to(copied.device)) == expected
    assert {each.device for each in theirs.parameters()} == {copied.device}


def test_wrappers(theirs, folder):
    expected = digest(folder)
    theirs.model.layers[0] = torch.compile(theirs.model.layers[0])
    for wrapped in (torch.compile(theirs), nn.DataParallel(theirs), nn.ModuleList([theirs, nn.Linear(48, 1)])):
        assert digest(wrapped) == expected


def test_embeddings_that_were_resized_or_untied(tmp_path):
    theirs = reference_model(write_checkpoint(tmp_path, tie_word_embeddings=True))
    theirs.resize_token_embeddings(280, mean_resizing=False)
    assert load_model(theirs, device="cpu").config.tied_embeddings
    assert digest(theirs.model) == digest(theirs)
    theirs.lm_head.weight = nn.Parameter(theirs.lm_head.weight * 2)
    assert_same_logits(load_model(theirs, device="cpu"), theirs)


def test_settings_count_as_they_are_now(theirs, their_tokenizer, tmp_path):
    theirs.generation_config.update(do_sample=True, temperature=0.5, eos_token_id=[7])
    their_tokenizer.add_special_tokens({"additional_special_tokens": ["<done>"]})
    their_tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<done>{% endfor %}"
    model, tokenizer = load(theirs, device="cpu", tokenizer=their_tokenizer)
    their_ids = their_tokenizer.apply_chat_template([user("Hi")], return_dict=False)
    their_tokenizer.chat_template = "changed again"
    save(model, tmp_path / "saved")
    for each, its_tokenizer in (model, tokenizer), load(tmp_path / "saved", device="cpu"):
        assert (Sampling.of(each).temperature, each.generation_defaults["eos_token_id"]) == (0.5, [7, 259])
        assert its_tokenizer.chat([user("Hi")]).ids == their_ids
        assert list(map(its_tokenizer.encode, TEXTS)) == list(map(their_tokenizer.encode, TEXTS))


def test_a_peft_model_is_taken_as_it_would_run_now(folder):
    theirs = tuned(folder, modules_to_save=["norm"])
    seen = set()

    def check():
        model = load_model(theirs, device="cpu")
        assert_same_logits(model, theirs)
        seen.add(round(float(model(IDS).sum()), 1))

    check()
    with theirs.disable_adapter():
        check()
    with peft.helpers.rescale_adapter_scale(theirs, 0.5):
        check()
    theirs.add_adapter("second", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    theirs.set_adapter("second")
    check()
    assert len(seen) == 4
    theirs.set_adapter("default")
    theirs.merge_adapter()
    check()


def test_two_active_adapters_and_a_changed_base(theirs):
    theirs.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa"), "first")
    theirs.add_adapter(peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"]), "second")
    theirs.set_adapter(["first", "second"])
    train(theirs)
    assert_same_logits(load_model(theirs, device="cpu"), theirs)


class Packed(torch.Tensor):
    """As the tensors of a quantiser, which claim a float dtype."""

    def __tensor_flatten__(self):
        return ["codes", "scales"], None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.to("meta"), "no values for 'lm_head.weight', which is on the meta device"),
        (lambda x: x.to(torch.int8), r"is quantised \('lm_head.weight' is int8"),
        (lambda x: x.to(torch.float8_e4m3fn), "is quantised"),
        (lambda x: x.as_subclass(Packed), r"is quantised \('lm_head.weight' is a Packed"),
        (lambda x: x[:, :5], "has the shape"),
    ],
)
def test_weights_that_cannot_be_copied(theirs, change, message):
    theirs.lm_head.weight = nn.Parameter(change(theirs.lm_head.weight.data), requires_grad=False)
    with pytest.raises(MinillmError, match=message):
        load_model(theirs)


def test_other_things_are_refused(theirs, folder):
    prompted = peft.get_peft_model(theirs, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for call, message in [
        (lambda: load(theirs), "give `tokenizer`"),
        (lambda: load(theirs, tokenizer=3), "not a int"),
        (lambda: load_model(theirs, revision="main"), "takes no `revision`"),
        (lambda: load_model(theirs.state_dict()), "not a OrderedDict"),
        (lambda: load_model(load_model(folder)), "holds 0 transformers models"),
        (lambda: load_model(nn.ModuleList([theirs, reference_model(folder)])), "holds 2 transformers models"),
        (lambda: load_model(prompted), "'PROMPT_TUNING' is not supported"),
    ]:
        with pytest.raises(MinillmError, match=message):
            call()
