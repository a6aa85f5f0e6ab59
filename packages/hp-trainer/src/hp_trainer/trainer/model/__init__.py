"""All that is decided about a model before its weights load: its tokenizer, modules, layout and limits."""
