"""The model runner: turns a scheduled batch into arrays, and runs compiled programs on them."""
