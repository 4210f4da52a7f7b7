"""A checkpoint's tokenizer and chat templates."""
