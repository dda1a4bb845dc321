"""An export's model card."""

import re
from pathlib import Path

from longcarry.configs.schema import ModelConfig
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


def model_card(model: ModelConfig, stock: bool, history: str) -> str:
    counts = parameters_by_part(model)
    rows = {f"{part} parameters": f"{count:,}" for part, count in counts.items() if count}
    rows |= {"layers, width": f"{model.num_hidden_layers}, {model.hidden_size:,}"}
    rows |= {"attention": f"a window of {model.window:,} tokens, and {model.sinks} sinks"}
    if model.dsrn:
        rows["DSRN"] = f"a slow state of {model.dsrn.state_dim:,} after every {model.dsrn.stride} layers"
    paths = {"linear path": model.has_linear_path, "depth path": model.has_depth_path, "soft cap": model.softcap}
    if any(paths.values()):
        rows["MoDA"] = ", ".join(name for name, on in paths.items() if on)
    additions = " and ".join(part for part in ("DSRN", "MoDA") if part in rows)
    source = model.init_from or ""
    from_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not Path(source).exists()  # a path is nobody's business
    return CARD.format(
        base=f"base_model: {source}\n" if from_hub else "",
        additions=additions and f" with {additions}",
        history=history,
        table="\n".join(f"| {name} | {value} |" for name, value in rows.items()),
        needs="It is a stock Qwen2 with a sliding window." if stock else NEEDS,
        trust="" if stock else ", trust_remote_code=True",
    )
