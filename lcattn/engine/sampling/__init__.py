"""From logits to tokens: the sampler, penalties and grammar constraints."""
