"""Embeddings and reranking, as OpenAI and Cohere spell them."""
