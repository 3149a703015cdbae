"""Reading a Llama, Qwen3 or LFM2 of Hugging Face, from a folder or from the Hub."""
