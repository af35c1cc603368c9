"""`kvatlas serve --processes N`, which runs each front in a process of its own.

The first process keeps the coordinator and the admin port. `supervisor` starts the fronts from
there, and `front_process` is their program. Each front has one `channel` to the first process, over
which `remote_coordinator` and `remote_front` carry the calls of `coordination/interface.py`.
"""
