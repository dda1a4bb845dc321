"""Lets transformers find the model's code, which is that of the installed longcarry package.

The subclasses make `save_pretrained` copy this file, and not that code.
"""

from longcarry.model.hub import causal_lm


class LongcarryConfig(causal_lm.LongcarryConfig):
    pass


class LongcarryForCausalLM(causal_lm.LongcarryForCausalLM):
    config_class = LongcarryConfig
