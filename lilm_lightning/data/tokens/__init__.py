"""Tokenizers, and the cache of token shards."""
