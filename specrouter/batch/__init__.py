"""`specrouter batch`: answers a file of prompts or of OpenAI's requests, and can be resumed."""
