"""Lets transformers find the model's code, which is that of the installed longcarry package.

The subclasses make `save_pretrained` copy this file, and not that code.
transformers runs this file only under `trust_remote_code=True`, so a memory's code in config.json may then run too.
"""

from longcarry.model.hub import causal_lm


class LongcarryConfig(causal_lm.LongcarryConfig):
    pass


class LongcarryForCausalLM(causal_lm.LongcarryForCausalLM):
    config_class = LongcarryConfig
    trusts_stored_code = True
