"""What is known of a model without loading it: its files, its settings and its rules. No tensor code."""
