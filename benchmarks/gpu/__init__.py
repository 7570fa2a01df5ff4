"""Measures on a GPU. They need no network, and only the packages of text models."""
