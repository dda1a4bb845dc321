"""Small tokenizers with the habits of real ones that cannot be downloaded without a licence."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from longcarry.data.prepare.recall import FILLER, KEYS, QUESTION
from tests.data.support import numbered

CORPUS = [*numbered(40), QUESTION.format(" ".join(KEYS)) + FILLER, "<s>a</s> <unk><|endoftext|> " * 20]
QWEN2_WORDS = r"""(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"""  # noqa: E501


def save(folder, tree, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tree))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit(folder, change):
    tree = json.loads((folder / "tokenizer.json").read_text())
    change(tree)
    (folder / "tokenizer.json").write_text(json.dumps(tree))
    return folder


def llama2(folder, **settings):
    """It has a BOS, falls back on bytes and normalises its special tokens, which its merges can also spell."""
    made = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    made.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=340, special_tokens=first, show_progress=False))
    tree = json.loads(made.to_str())
    tree["added_tokens"] = [token | {"normalized": True} for token in tree["added_tokens"][:3]]
    tree["model"]["vocab"] |= {"</": 340, "s>": 341, "</s": 342}
    tree["model"]["vocab"] = {piece: number for number, piece in enumerate(tree["model"]["vocab"])}
    tree["model"]["merges"] = [["<", "/"], ["</", "s"], ["</s", ">"], *tree["model"]["merges"]]
    declared = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return save(folder, tree, **declared | settings)


def byte_level(folder, alphabet=True, **settings):
    """Qwen2's rules, with special and plain added tokens after the model's own. It also drops merges and truncates."""
    made = Tokenizer(models.BPE())
    made.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(QWEN2_WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    made.pre_tokenizer = pre_tokenizers.Sequence(steps)
    made.decoder = decoders.ByteLevel()
    letters = pre_tokenizers.ByteLevel.alphabet() if alphabet else []
    made.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=320, initial_alphabet=letters, show_progress=False))
    made.add_special_tokens(["<|endoftext|>", "<|im_end|>"])
    made.add_tokens(["<tool_call>"])
    made.model.dropout = 0.5
    made.enable_truncation(8)
    return save(folder, json.loads(made.to_str()), **{"tokenizer_class": "Qwen2Tokenizer"} | settings)
