"""The families of models that need a library of the extra `kvatlas[models]`.

Each module imports its library only when such a model is loaded.
"""
