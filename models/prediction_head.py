"""The head for multi-token prediction (MTP): one more layer, which predicts the token after
next."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from lcattn.models.config import ModelConfig, residual_size
from lcattn.models.decoder import Decoder
from lcattn.models.families.hf_config import Family
from lcattn.models.layers.linear import Linear
from lcattn.models.layers.norm import RMSNorm
from lcattn.models.names import has_experts


class PredictionHead(Decoder):
    """A decoder of one layer, which borrows the model's vocabulary."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        del self.embed_tokens
        size = config.hidden_size

        def linear(inputs: int) -> Linear:
            return Linear((size, inputs), self.shards, rngs, quantizable=False)

        self.pre_fc_norm_embedding = RMSNorm(size, config)
        self.pre_fc_norm_hidden = RMSNorm(residual_size(config), config)
        if config.streams is None:
            self.fc = linear(2 * size)
        else:
            self.fc_embedding, self.fc_hidden = linear(size), linear(size)

    def inputs(self, model: Decoder, hidden: jax.Array, next_tokens: jax.Array) -> jax.Array:
        """What its layer takes, from what the last one of `model` gave for the tokens before."""
        embedded = self.pre_fc_norm_embedding(model.embed_tokens.embed(next_tokens))
        if self.config.streams is None:
            normed = self.pre_fc_norm_hidden(model.norm(hidden).astype(hidden.dtype))
            return self.fc(jnp.concatenate([embedded, normed], axis=-1))
        streams = self.pre_fc_norm_hidden(hidden).reshape(
            *embedded.shape[:-1], -1, embedded.shape[-1]
        )
        return (self.fc_hidden(streams) + self.fc_embedding(embedded)[..., None, :]).reshape(
            hidden.shape
        )

    def ends(self, model: Decoder) -> Decoder:
        """`model` with this head's last norm, for its logits and for the inputs of deeper
        drafts."""
        ends, name = (
            copy.copy(model),
            "norm" if self.config.streams is None else "hyper_connection_mixer",
        )
        setattr(ends, name, getattr(self, name))
        return ends


def head_config(config: ModelConfig, family: Family) -> ModelConfig:
    """That of the head of a model with `config`, unquantized."""
    experts = config.experts if has_experts(config, config.num_layers - 1) else None
    return dataclasses.replace(
        config,
        num_layers=1,
        windows=(),
        no_rope_layers=(),
        recurrent=None,
        ngrams=None,
        experts=experts and dataclasses.replace(experts, dense_layers=()),
        tied_embeddings=True,
        weight_formats=(),
        family=dataclasses.replace(family, decoder=PredictionHead),
    )
