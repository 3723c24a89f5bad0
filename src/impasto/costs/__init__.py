"""How long a model's work takes, by arithmetic from its configs, the card and the layout. No tensor code."""
