"""A lilm model for transformers. The network itself is in the files that this one imports."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from lilm_lightning.model.cache import Cache
from lilm_lightning.model.config import LilmConfig
from lilm_lightning.model.decoding import Row, decode
from lilm_lightning.model.layers import project
from lilm_lightning.model.network import LilmModel
from lilm_lightning.model.sampling import Sampling

_FIELDS = [field.name for field in fields(LilmConfig)]


class LilmPreTrainedConfig(PreTrainedConfig):
    model_type = "lilm"
    keys_to_ignore_at_inference = ["cache"]  # noqa: RUF012
    attribute_map = {"hidden_size": "n_embd", "num_attention_heads": "n_head"}  # noqa: RUF012

    def __init__(self, **settings: Any) -> None:
        own = LilmConfig(**{name: settings.pop(name) for name in _FIELDS if name in settings})
        # The length that it was trained for. max_seq_len is the longest that it accepts.
        settings.setdefault("max_position_embeddings", own.max_seq_len)
        super().__init__(**settings)
        # Afterwards, or transformers would rename the entries of layer_types.
        for name, value in asdict(own).items():
            setattr(self, name, value)
        self.tie_word_embeddings = own.tie_embeddings


class LilmCache(Cache):
    """The cache, with the names that `generate` asks for."""

    is_compileable = False
    is_croppable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.select(beam_idx)


def _require_consecutive(positions: Tensor, mask: Tensor | None) -> None:
    """Packed sequences start their positions again, and would see one another here."""
    steps = positions.diff(dim=1) != 1
    if (steps if mask is None else steps & mask[:, 1:].bool() & mask[:, :-1].bool()).any():
        raise ValueError("A lilm model takes only consecutive position_ids. Pad, and do not pack.")


class LilmBackbone(LilmModel):
    """The network up to its last hidden state, with the arguments of transformers' base models."""

    def __init__(self, config: LilmPreTrainedConfig) -> None:
        super().__init__(LilmConfig(**{name: getattr(config, name) for name in _FIELDS}))
        self.gradient_checkpointing = self.config.activation_checkpointing
        self.pad_token_id = getattr(config, "pad_token_id", None)
        if self.lm_head is None:  # transformers ties a head of its own to the embedding.
            self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """`attention_mask` is (B, cached + new tokens), and decides the positions too."""
        if "read_out" in kwargs:  # lilm's own decoding calls it as the plain network.
            return super().forward(input_ids, cache=cache, **kwargs)
        for name in ("inputs_embeds", "output_attentions", "output_hidden_states"):
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise ValueError(f"A lilm model does not take {name}.")
        if attention_mask is not None and attention_mask.ndim != 2:
            raise ValueError("A lilm model takes an attention_mask of (batch, tokens) only.")
        cache = kwargs.get("past_key_values") or cache
        if cache is not None and not isinstance(cache, Cache):
            raise TypeError("A lilm model takes only a cache that it has returned itself.")
        if cache is None and use_cache is not False and not self.training:
            cache = LilmCache()
        mask = None if attention_mask is None else attention_mask[:, -input_ids.size(1) :]
        if (positions := kwargs.get("position_ids")) is not None:
            _require_consecutive(positions[:, -input_ids.size(1) :], mask)

        if self.pad_token_id == self.embed_tokens.num_embeddings:
            # The vocabulary had no token to spare, so padding has no embedding of its own.
            input_ids = input_ids.masked_fill(input_ids == self.pad_token_id, 0)
        self.config.activation_checkpointing = self.gradient_checkpointing
        mask = None if mask is None or mask.all() else mask
        hidden = super().forward(input_ids, lambda hidden, _: hidden, cache=cache, mask=mask)
        parts: dict[str, Any] = {"last_hidden_state": hidden, "cache": cache}
        output = BaseModelOutputWithPast(**parts)
        return output.to_tuple() if return_dict is False else output


class LilmForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = LilmPreTrainedConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["LilmBackbone"]  # noqa: RUF012
    _tied_weights_keys = {"model.lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012
    _supports_sdpa = True
    # A convolution's state cannot be wound back, as assisted decoding would need.
    _is_stateful = True

    def __init__(self, config: LilmPreTrainedConfig) -> None:
        super().__init__(config)
        self.model = LilmBackbone(config)
        self.post_init()  # type: ignore[no-untyped-call]

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def initialize_weights(self) -> None:
        super().initialize_weights()  # type: ignore[no-untyped-call]
        # Loading leaves the buffers that the weights file lacks as empty memory.
        self.model.rebuild_unsaved(self.model.config)

    def complete_rows(self, rows: Sequence[Row], vocab_size: int, **sampling: Any) -> None:
        """Finish the rows with lilm's own decoding, as a served model does."""
        for _ in decode(self.model, rows, Sampling(**sampling), vocab_size=vocab_size):
            pass

    def get_output_embeddings(self) -> nn.Module:
        head: nn.Module = self.model.head
        return head

    def set_output_embeddings(self, new_embeddings: nn.Linear) -> None:
        self.model.lm_head = new_embeddings

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        hidden = self.model(input_ids, attention_mask, cache, use_cache, **kwargs)
        logits = project(hidden.last_hidden_state[:, -logits_to_keep:], self.model.head.weight)
        loss = None
        if labels is not None:
            if attention_mask is not None:
                # Nothing predicts the first token after left padding, though Trainer counts it.
                follows_padding = attention_mask[:, -input_ids.size(1) :].roll(1, dims=1) == 0
                given, labels = labels, labels.masked_fill(follows_padding, -100)
                if (counted := kwargs.get("num_items_in_batch")) is not None:
                    left, before = ((x[:, 1:] != -100).sum().clamp(min=1) for x in (labels, given))
                    kwargs["num_items_in_batch"] = counted * left / before
            loss = self.loss_function(logits, labels, logits.size(-1), **kwargs)
        parts: dict[str, Any] = {"loss": loss, "logits": logits, "cache": hidden.cache}
        output = CausalLMOutputWithPast(**parts)
        return output.to_tuple() if return_dict is False else output
