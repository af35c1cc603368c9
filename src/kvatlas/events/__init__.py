"""This package has the model of KV events, and one codec for each wire format."""
