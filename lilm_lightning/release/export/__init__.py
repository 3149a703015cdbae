"""Writing a trained model for transformers, llama.cpp or Ollama, and checking it there."""
