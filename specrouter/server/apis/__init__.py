"""The clients' APIs. Each turns bodies into requests, and outputs into its own JSON."""
