"""Where queries and keys stand: RoPE and dual chunk attention."""
