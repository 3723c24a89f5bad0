"""The `impasto` command. Modules here import slow things only when their command runs."""
