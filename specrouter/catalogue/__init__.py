"""The models that a server offers, which of them are loaded, and which goes next."""
