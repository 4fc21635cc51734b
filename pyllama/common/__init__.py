"""What the tools share: finding models, chat, and the generation loop."""
