"""How the stock architectures of llama.cpp and transformers hold a model, in both directions."""
