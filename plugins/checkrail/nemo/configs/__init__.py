"""Training configs as files: composing one, and reading its loaders, tokenizer and bins."""
