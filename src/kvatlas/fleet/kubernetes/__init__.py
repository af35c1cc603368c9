"""Workers from the Pods of an InferencePool or of a label selector.

`watch` follows the Pods on the API server, and `pods` turns them into workers. Both need the extra
`kvatlas[kubernetes]`.
"""
