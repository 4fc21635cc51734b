"""Every GPU kernel, once, in the language of gpu/language. Each function says what one thread does."""
