"""The gated delta rule: `solve` and `scan` for chunked prefill, and recurrent `decode`."""
