"""Runs tokenizer.json as it is. Beside a Qwen2 model, transformers would otherwise split text by Qwen2's rules."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
