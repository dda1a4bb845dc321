"""`Decoder` behind transformers' interface. Exports import these two classes, so their names and place are fixed."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from longcarry.configs.pretrained import model_of
from longcarry.model.decoder import Decoder
from longcarry.model.generation import advance, lay_out_for_decoding
from longcarry.model.hub.cache import StateCache
from longcarry.model.state import State
from longcarry.model.weights import initial_weight

IGNORED = -100  # transformers' label for no target
NOT_OFFERED = ("inputs_embeds", "output_attentions", "output_hidden_states")


class LongcarryConfig(PreTrainedConfig):
    """Its keys are those of an export's config.json, which `configs.pretrained` reads."""

    model_type = "longcarry"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["past_key_values", "cache"]


class LongcarryForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = LongcarryConfig
    base_model_prefix = "model"
    trusts_stored_code = False  # the subclass in an export's modeling_longcarry.py does
    _tied_weights_keys: ClassVar[dict[str, str]] = {"model.lm_head.weight": "model.embed_tokens.weight"}
    _no_split_modules: ClassVar[list[str]] = ["Decoder"]
    # Assisted decoding takes tokens back, which recurrent state cannot.
    _supported_generation_modes = tuple(mode for mode in GenerationMode if mode != GenerationMode.ASSISTED_GENERATION)

    def __init__(self, config: LongcarryConfig) -> None:
        super().__init__(config)
        model = model_of(config.to_dict(), config.name_or_path)
        if self.trusts_stored_code:
            model.run_stored_code()
        self.model = Decoder(model)
        self.post_init()

    @torch.no_grad()
    def initialize_weights(self) -> None:
        """With longcarry's initial values, and only the weights that no file gave."""
        for name, weight in self.model.named_parameters():
            if not getattr(weight, "_is_hf_initialized", False):
                weight.copy_(initial_weight(self.model.config, torch.initial_seed(), name, weight.shape))

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> Any:
        loaded = super().from_pretrained(*arguments, **options)
        causal_lm = loaded[0] if isinstance(loaded, tuple) else loaded  # a tuple under output_loading_info
        lay_out_for_decoding(causal_lm.model)
        return loaded

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._lay_out_by_rows()
        return super().train(mode)

    def save_pretrained(self, *arguments: Any, **options: Any) -> None:
        self._lay_out_by_rows()
        super().save_pretrained(*arguments, **options)

    def _lay_out_by_rows(self) -> None:
        """Undo `lay_out_for_decoding`, since optimizers and safetensors expect contiguous weights."""
        for weight in self.parameters():
            if not weight.is_contiguous():
                weight.data = weight.data.contiguous()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.model.lm_head

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        """`cache` is transformers' newer name for `past_key_values`."""
        refused = [name for name in NOT_OFFERED if options.get(name) is not None and options[name] is not False]
        if refused:
            raise ValueError(f"longcarry models do not offer {' or '.join(refused)}")
        if input_ids is None or input_ids.ndim != 2 or not input_ids.shape[1]:
            raise ValueError("input_ids must be [batch, tokens], with one token or more")
        cache = _state_cache(past_key_values if cache is None else cache, rows=len(input_ids))
        unmasked = _unmasked(input_ids, attention_mask, cache.length)
        starts, marks = cache.starts(unmasked, position_ids)

        state = cache.state or State.for_decoding(self.model.config, len(input_ids), self.dtype, input_ids.device)
        skipped = 0  # the first tokens, whose logits are not wanted
        if isinstance(logits_to_keep, int) and logits_to_keep:
            skipped = max(0, input_ids.shape[1] - logits_to_keep)
        state = advance(self.model, input_ids[:, :skipped], starts[:, :skipped], state)
        output = self.model(input_ids[:, skipped:], starts[:, skipped:], state)
        cache.state = output.state
        cache.length += input_ids.shape[1]
        cache.marks = marks
        logits = output.logits
        if isinstance(logits_to_keep, Tensor):
            logits = logits[:, logits_to_keep]

        loss = None
        if labels is not None:
            # Padding is no target, and predicts none.
            labels = labels.masked_fill(~(unmasked & unmasked.roll(1, 1)), IGNORED)
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **options)
        return CausalLMOutputWithPast(loss, logits, None if use_cache is False else cache)


def _state_cache(given: Cache | None, rows: int) -> StateCache:
    if given is None:
        return StateCache()
    if not isinstance(given, StateCache):
        raise ValueError(f"a {type(given).__name__} cannot hold recurrent state; pass none, or one that it returned")
    if given.batch_size not in (-1, rows):
        raise ValueError(f"the cache has {given.batch_size} rows, and input_ids has {rows}")
    return given


def _unmasked(input_ids: Tensor, attention_mask: Tensor | None, before: int) -> Tensor:
    rows, length = input_ids.shape
    if attention_mask is None:
        return torch.ones_like(input_ids, dtype=torch.bool)
    if attention_mask.shape not in ((rows, length), (rows, before + length)):
        raise ValueError(f"attention_mask must be {[rows, before + length]}, not {list(attention_mask.shape)}")
    return attention_mask[:, -length:].bool()
