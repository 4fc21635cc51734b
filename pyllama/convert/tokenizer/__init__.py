"""Converting a checkpoint's tokenizer files to GGUF's keys."""
