"""What a user changes in the scores: a soft cap, sink logits, `score_mod` and `mask_mod`."""
