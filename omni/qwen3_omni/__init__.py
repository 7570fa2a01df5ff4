"""Qwen3-Omni: a thinker whose hidden states drive a talker, whose codec frames a vocoder turns into speech."""
