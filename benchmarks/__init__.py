"""kvatlas beside Dynamo's indexer, in one run. docs/performance.md gives the method."""
