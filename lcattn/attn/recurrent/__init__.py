"""Linear attention by the gated delta rule, which keeps a state of fixed size."""
