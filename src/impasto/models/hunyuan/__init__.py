"""HunyuanImage-3.0: one mixture-of-experts language model reads the prompt, may write, and then denoises."""
