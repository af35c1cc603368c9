"""`kvatlas index`: the index behind the HTTP API of Dynamo's standalone indexer."""
