"""The flags that several commands share: each module adds its own to a parser, and reads them back."""
