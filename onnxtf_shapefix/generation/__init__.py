"""Generate tokens and text with any decoder: sessions, the token loop, sampling, the tokenizer and its settings."""
