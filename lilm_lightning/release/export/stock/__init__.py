"""Exports that unmodified runtimes can run: llama.cpp, Ollama and transformers."""
