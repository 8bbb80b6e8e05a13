"""Texts and tiny tokenizers for the tests."""

import io
import json

import sentencepiece
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TEXTS = [
    "The river's bend hid the mill; we didn't see it until 1874.",
    " A leading space,  two inside and one behind ",
    "Notes\n\n1. First\n2. Second, a  1 and 12345",
    "def f(x):\n        return {'a': x ** 2}\t# tab\r\n",
    "北京是中国的首都，人口超过两千万。",
    "Съешь же ещё этих мягких французских булок.",
    "Hi 👋🏽 👩‍👩‍👧 𝔘 cafe\u0301",
    "",
]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CORPUS = [*TEXTS[:4], TEXTS[5], "user assistant system Question: Answer: the cat sat on the mat"] * 4


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def write_config(folder, **keys):
    path = folder / "tokenizer_config.json"
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | keys))


def added(tokens, **flags):
    return {str(token_id): {"content": token, "normalized": False, **flags} for token, token_id in tokens.items()}


def train_byte_bpe(special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def byte_level(folder):
    """Like Llama 3: a start token, and a post-processor that would trim offsets."""
    tokenizer = train_byte_bpe(MARKERS)
    tokenizer.add_tokens(["<think>", "zebra"])
    start = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), start])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_config(folder, bos_token="<s>", eos_token="<|im_end|>", chat_template=CHATML)


def merges(folder, tokenizer_class="Qwen2Tokenizer"):
    tokenizer = train_byte_bpe(["<|endoftext|>"])
    tokenizer.model.save(str(folder))
    ids = {token: tokenizer.get_vocab_size() + place for place, token in enumerate(MARKERS)}
    decoder = added(ids, special=True) | added({"<think>": max(ids.values()) + 1}, special=False)
    write_config(folder, tokenizer_class=tokenizer_class, added_tokens_decoder=decoder, chat_template=CHATML)


def train_pieces(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=400,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return model.getvalue()


def pieces(folder):
    (folder / "tokenizer.model").write_bytes(train_pieces())
    decoder = added({"<|im_start|>": 400, "<|im_end|>": 401}, special=True) | added({"<think>": 402}, special=False)
    write_config(folder, tokenizer_class="LlamaTokenizer", added_tokens_decoder=decoder, chat_template=CHATML)


def byte_fallback(folder, first_only=False):
    """A sentencepiece vocabulary as tokenizer.json: like Llama 2's, or with `first_only` like Mistral v0.3's."""
    letters = sorted(set("".join(CORPUS).replace(" ", "▁")) - {"\n"})
    pairs = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁"), ("a", "t")]
    tokens = ["<unk>", *MARKERS, *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, pairs)]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, pairs, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.add_special_tokens(["<unk>", *MARKERS])
    tokenizer.add_tokens(["<think>"])
    if first_only:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_config(folder, bos_token="<s>", eos_token="</s>", chat_template=CHATML)


BUILDERS = {
    "byte_level": byte_level,
    "merges": merges,
    "pieces": pieces,
    "byte_fallback": byte_fallback,
    "metaspace": lambda folder: byte_fallback(folder, first_only=True),
}
