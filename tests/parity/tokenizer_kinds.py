"""Small tokenizers with the stages of each family, which the tokenizers package trains."""

import functools
import json

from program import FIXED_TEXT
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_PATTERN

SIZE = 690
MARK = "\u2581"
TEXT = FIXED_TEXT + "三国演义 " * 20 + "<a> </a> 1234567 café " * 40
SENTENCEPIECE_SPECIALS = ["<unk>", "<s>", "</s>"]


def starting_with(tokenizer, token):
    special = [(token, tokenizer.token_to_id(token))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{token} $A", special_tokens=special)
    return tokenizer


def byte_level(pattern, specials, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    split = pre.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=SIZE - 10, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_special_tokens(specials)
    return tokenizer


def sentencepiece(specials, strips_space=True):
    """As in a converted SentencePiece model, any two tokens that spell a third are a merge."""
    learner = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=SIZE - 270, show_progress=False)
    learner.train_from_iterator(TEXT.replace(" ", MARK).splitlines(), trainer)
    learned = list(json.loads(learner.to_str())["model"]["vocab"])
    tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *learned]
    cuts = [(token[:at], token[at:]) for token in learned for at in range(1, len(token))]
    merges = [(left, right) for left, right in cuts if left in learned and right in learned]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(specials)
    stages = [decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(stages + [decoders.Strip(" ", left=1)] * strips_space)
    return tokenizer


def llama2():
    tokenizer = sentencepiece(SENTENCEPIECE_SPECIALS)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(MARK), normalizers.Replace(" ", MARK)])
    return starting_with(tokenizer, "<s>")


def llama2_with_normalized_specials():
    described = json.loads(llama2().to_str())
    for token in described["added_tokens"]:
        token["normalized"] = True
    return Tokenizer.from_str(json.dumps(described))


def mistral(scheme="first", split=False):
    tokenizer = sentencepiece(SENTENCEPIECE_SPECIALS)
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=split)
    return starting_with(tokenizer, "<s>")


def gemma():
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
    tokenizer = sentencepiece(specials, strips_space=False)
    tokenizer.normalizer = normalizers.Replace(" ", MARK)
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", 2 * MARK)])
    return starting_with(tokenizer, "<bos>")


def llama3():
    names = ["begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eot_id"]
    pattern = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
    tokenizer = byte_level(pattern, [f"<|{name}|>" for name in names], ignore_merges=True)
    return starting_with(tokenizer, "<|begin_of_text|>")


def qwen():
    tokenizer = byte_level(QWEN_PATTERN, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    return tokenizer


KINDS = {
    "llama2": llama2,
    "llama2 with normalized specials": llama2_with_normalized_specials,
    "mistral": mistral,
    "metaspace that splits": lambda: mistral("always", split=True),
    "gemma": gemma,
    "llama3": llama3,
    "qwen": qwen,
}


@functools.cache
def trained(kind):
    return KINDS[kind]()


def save_tokenizer(kind, folder, **options):
    """As transformers saves it, with the family's start and end tokens."""
    start, end = {
        "gemma": ("<bos>", "<eos>"),
        "llama3": ("<|begin_of_text|>", "<|eot_id|>"),
        "qwen": (None, "<|im_end|>"),
    }.get(kind, ("<s>", "</s>"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=trained(kind), bos_token=start, eos_token=end, **options
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
