"""Write a tokenizer's files for an export, so that transformers gives the ids that training gave."""

import json
from typing import Any

from tokenizers import processors

from longcarry.data.tokenizer import Tokenizer
from longcarry.data.tokenizer.spec import CHAT_TEMPLATE, MATCHING, SPEC, TOKEN_LISTS, Spec, Tree

PLAIN_CLASS = "PreTrainedTokenizerFast"
# The keys of tokenizer_config.json, other than the names of tokens, that change no id.
HARMLESS = ("chat_template", "model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces")


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the document separator, and then the ids at which the model's makers stop, such as the end of a turn."""
    spec = tokenizer.spec()
    declared = [spec.ids[token] for token in spec.declared("eos_token")]
    return list(dict.fromkeys([tokenizer.eos_id, *spec.stop_ids, *declared]))


def exported_spec(tokenizer: Tokenizer, spec: Spec) -> bytes:
    """Make a tokenizer.json that adds only the BOS of training, and has no truncation, padding or dropout."""
    specials = spec.specials(tokenizer.eos_id, tokenizer.bos_id)
    added = {token["content"]: token for token in spec.added}
    for token in sorted(specials):
        flags = added.get(token) or dict.fromkeys(MATCHING, False)
        # A normalised `</s>` is found only after a space, and decoded with one.
        added[token] = flags | {"id": spec.ids[token], "content": token, "special": True, "normalized": False}
    tree = spec.tree | {
        "truncation": None,
        "padding": None,
        "added_tokens": sorted(added.values(), key=lambda token: spec.ids[token["content"]]),
        "post_processor": _post_processor(tokenizer, spec),
        "model": spec.tree["model"] | ({"dropout": None} if spec.kind == "BPE" else {}),
    }
    return json.dumps(tree, ensure_ascii=False).encode()


def _post_processor(tokenizer: Tokenizer, spec: Spec) -> Tree | None:
    opening, closing = spec.template_ids()
    wanted_opening = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    if opening == wanted_opening and not closing:
        return spec.tree.get("post_processor")
    if tokenizer.bos_id is None:
        return None
    bos = {"id": "bos", "ids": [tokenizer.bos_id], "tokens": [spec.tokens[tokenizer.bos_id]]}
    template = processors.TemplateProcessing(single="bos $A", pair="bos $A bos:1 $B:1", special_tokens=[bos])
    return json.loads(template.__getstate__())


def exported_settings(tokenizer: Tokenizer, spec: Spec, pretrained: bool, as_declared: bool) -> dict[str, Any]:
    """Make tokenizer_config.json. `as_declared` keeps the original's, so that transformers treats the two alike."""
    specials = spec.specials(tokenizer.eos_id, tokenizer.bos_id)
    eos = spec.tokens[tokenizer.eos_id]
    if as_declared:
        original = {key: value for key, value in spec.settings.items() if key != "auto_map"}
        settings = {"tokenizer_class": PLAIN_CLASS, "eos_token": eos} | original
    else:
        settings = {key: spec.settings[key] for key in HARMLESS if key in spec.settings}
        for key in spec.settings:
            named = [token for token in spec.declared(key) if token in specials]
            if named and key in TOKEN_LISTS:
                settings[key] = named
            elif named and key.endswith("_token"):
                settings[key] = named[0]
        # A model's own class rebuilds a part of tokenizer.json: GPT-2's drops SmolLM2's splitting of digits.
        settings["tokenizer_class"] = "Qwen2Tokenizer" if _fits_qwen2_class(spec) else PLAIN_CLASS
        is_chat = pretrained and ("chat_template" in settings or CHAT_TEMPLATE in spec.files)
        if not (is_chat and "eos_token" in settings):  # a chat template may end its turns with that token
            settings["eos_token"] = eos
    if tokenizer.bos_id is not None:
        settings["bos_token"] = spec.tokens[tokenizer.bos_id]
    return settings | {
        "add_bos_token": tokenizer.bos_id is not None,
        "add_eos_token": False,
        "pad_token": settings.get("pad_token") or eos,
        "model_input_names": ["input_ids", "attention_mask"],
    }


def _fits_qwen2_class(spec: Spec) -> bool:
    """Whether it names Qwen2's class, and already has the rules that this class would impose on it."""
    if not str(spec.settings.get("tokenizer_class")).startswith("Qwen2Tokenizer"):
        return False
    from transformers import Qwen2Tokenizer

    qwen2 = Spec("Qwen2", {SPEC: Qwen2Tokenizer().backend_tokenizer.to_str().encode()})
    return spec.rules() == qwen2.rules()
