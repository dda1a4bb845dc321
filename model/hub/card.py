"""An export's model card."""

import re
from collections import defaultdict
from pathlib import Path

from longcarry.configs.schema import ModelConfig
from longcarry.model.memories import memories_of
from longcarry.model.weights import parameters_by_part

CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [longcarry]
{base}---

# A Qwen2 decoder{additions}

{history}

| | |
|---|---|
{table}

## Use

{needs}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "path or hub name of this model"
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
model = AutoModelForCausalLM.from_pretrained(folder{trust})
tokens = model.generate(**tokenizer("Once upon a time", return_tensors="pt"), max_new_tokens=50)
print(tokenizer.decode(tokens[0]))
```

## Credit

Made with longcarry. The decoder is Qwen2's. DSRN memory is after Echo-DSRN, and MoDA attention is after GLADIUS and
Mixture-of-Depths Attention.
"""
NEEDS = """\
It needs the `longcarry` package, which holds the model's code. State is carried from a row's first unmasked token, or
from a position id of 0; an EOS clears nothing. Pad on the left to generate. The cache cannot be cropped."""
OWN_CODE = """

Loading it also runs the Python code that config.json holds under `memories`. Read that before you trust it."""


def model_card(model: ModelConfig, stock: bool, history: str) -> str:
    rows = {f"{part} parameters": f"{count:,}" for part, count in parameters_by_part(model).items() if count}
    rows["layers, width"] = f"{model.num_hidden_layers}, {model.hidden_size:,}"
    rows["attention"] = f"a window of {model.window:,} tokens, and {model.sinks} sinks"
    additions = _additions(model)
    rows |= additions
    needs = "It is a stock Qwen2 with a sliding window." if stock else NEEDS
    return CARD.format(
        base=f"base_model: {model.init_from}\n" if _is_hub_name(model.init_from) else "",
        additions=f" with {' and '.join(additions)}" if additions else "",
        history=history,
        table="\n".join(f"| {name} | {value} |" for name, value in rows.items()),
        needs=needs + OWN_CODE if model.memories else needs,
        trust="" if stock else ", trust_remote_code=True",
    )


def _additions(model: ModelConfig) -> dict[str, str]:
    """By title, what the model has beside Qwen2."""
    phrases = defaultdict(list)
    for memory in memories_of(model):
        phrases[memory.title].append(memory.describe())
    if model.softcap:
        phrases["MoDA"].append("soft cap")
    return {title: ", ".join(phrases[title]) for title in sorted(phrases)}


def _is_hub_name(source: str | None) -> bool:
    """A card may name a model on the hub, but no path on the machine that trained it."""
    if source is None or Path(source).exists():
        return False
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) is not None
