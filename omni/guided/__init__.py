"""Constrained output, on xgrammar, which a server imports only when its first guide comes."""
