"""`kvatlas index` serves the index through the HTTP API of Dynamo's standalone indexer."""
