"""How attention knows positions: RoPE with its K-shift, M-RoPE, ALiBi and relative position bias."""
