"""Chooses a layout from a model's configs and a card's data sheet. No tensor code."""
